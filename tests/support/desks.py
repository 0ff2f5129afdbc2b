"""A dispatcher with workers that do only what a test tells them to."""

from array import array
from itertools import count

from volery.protos.block_hash import reusable_hashes
from volery.protos.frames import CacheChanges, Load, Welcome
from volery.protos.sampling import ModelLimits
from volery.router.desk import Desk, Ticket
from volery.router.dispatch import Dispatcher
from volery.router.options import RouterOptions

BLOCK, STEP = 4, 100


def hashes_of(prompt):
    return reusable_hashes(b"", prompt, BLOCK)


class Desks:
    def __init__(self, workers=2, **options):
        self.dispatcher = Dispatcher(RouterOptions(**options))
        self.all, self.sent, self.refused, self._own = [], [], [], count(1000)
        for _ in range(workers):
            self.join()

    def join(self, kv_tokens=10**6, speed=0, holds=()):
        limits = ModelLimits(10**6, 10**6, kv_tokens)
        desk = Desk(
            f"w{len(self.all)}",
            Welcome(0, "", "", BLOCK, STEP, "", limits, {"p": None}),
            self.dispatcher.index,
        )
        desk.load = Load(tokens_per_s=speed)
        self.hold(desk, *holds)
        self.all.append(desk)
        self.dispatcher.join(desk)
        return desk

    def hold(self, desk, *prompts):
        held = array("Q", [block for prompt in prompts for block in hashes_of([*prompt, 0])])
        desk.cache.apply(CacheChanges(0, held.tobytes(), whole=True))

    def submit(self, prefix=(), own=1, max_tokens=8, **fields):
        prompt = [*prefix, *[next(self._own)] * own]
        ticket = Ticket(
            prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            block_size=BLOCK,
            hashes=() if "pipeline" in fields else hashes_of(prompt),
            notify=lambda x: (self.refused if x.refusal else self.sent).append(x),
            **fields,
        )
        self.dispatcher.submit(ticket)
        return ticket

    def block(self, **fields):
        """A prompt that keeps the next round from closing."""
        return self.submit(own=2 * STEP, **fields)

    def finish(self, *tickets):
        """Returns what is sent as a result."""
        before = len(self.sent)
        for ticket in tickets:
            self.dispatcher.end(ticket)
        for desk in dict.fromkeys(ticket.desk for ticket in tickets):
            self.dispatcher.report(desk, desk.load)
        return self.sent[before:]
