"""A dispatcher with workers that do only what a test tells them to."""

from array import array
from itertools import count

from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import CacheChanges, Load, Welcome
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Demand, Ticket
from volery.router.scheduling.worker_view import WorkerView

BLOCK, STEP = 4, 100


def hashes_of(prompt):
    return reusable_hashes(b"", prompt, BLOCK)


class Dispatching:
    def __init__(self, workers=2, **options):
        self.dispatcher = Dispatcher(RouterOptions(**options))
        self.all, self.sent, self.refused, self._own = [], [], [], count(1000)
        for _ in range(workers):
            self.join()

    def join(self, kv_tokens=10**6, speed=0, holds=()):
        limits = ModelLimits(10**6, 10**6, kv_tokens)
        view = WorkerView(
            f"w{len(self.all)}",
            Welcome(limits, {"p": None}, block_size=BLOCK, step_tokens=STEP),
            self.dispatcher.index,
        )
        view.load = Load(tokens_per_s=speed)
        self.hold(view, *holds)
        self.all.append(view)
        self.dispatcher.join(view)
        return view

    def hold(self, view, *prompts):
        held = array("Q", [block for prompt in prompts for block in hashes_of([*prompt, 0])])
        view.cache.apply(CacheChanges(0, held.tobytes(), whole=True))

    def submit(self, prefix=(), own=1, max_tokens=8, **fields):
        prompt = [*prefix, *[next(self._own)] * own]
        own_fields = {name: fields.pop(name) for name in ("bid", "urgent") if name in fields}
        demand = Demand(
            prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            block_size=BLOCK,
            hashes=() if "pipeline" in fields else hashes_of(prompt),
            **fields,
        )
        ticket = Ticket(demand, notify=self._note, **own_fields)
        self.dispatcher.submit(ticket)
        return ticket

    def _note(self, ticket):
        (self.refused if ticket.refusal else self.sent).append(ticket)

    def worker_of(self, ticket):
        return next(x for x in self.all if x.id == ticket.assignment.worker_id)

    def block(self, **fields):
        """A prompt that keeps the next round from closing."""
        return self.submit(own=2 * STEP, **fields)

    def finish(self, *tickets):
        """Returns what is sent as a result."""
        before = len(self.sent)
        for ticket in tickets:
            self.dispatcher.end(ticket)
        for view in dict.fromkeys(map(self.worker_of, tickets)):
            self.dispatcher.report(view, view.load)
        return self.sent[before:]
