"""Ways of ordering a round, and the welfare that each really delivers."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import count, product
from typing import Any, NamedTuple

from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.money import MICRO
from volery.protos.wire.frames import Load
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ordering import OrderedTicket
from volery.router.scheduling.ticket import Stage, Ticket
from volery.router.scheduling.worker_queue import LOW_STEPS
from volery.router.scheduling.worker_view import WorkerView
from volery.workers.options import EngineOptions

GROUPS, MEMBERS = 8, 16
# "tight" has new prefixes in each wave, and "resident" the same ones in a roomy pool. The others
# have the tight pool: with the same prefixes, and with new ones that tenants' turns cut across.
CACHES = "tight", "resident", "recurring", "scattered"
BLIND, SORTED = "bid-blind", "sort by bid"
CONTENDERS = {
    "auction": RouterOptions(),
    "auction, not lifted": RouterOptions(lift_resident=False),
    BLIND: RouterOptions(admission="prefix"),
    "fcfs": RouterOptions(admission="fcfs"),
    SORTED: RouterOptions(),
}


class Shape(NamedTuple):
    """Each worker gets `waves` of GROUPS x MEMBERS requests. Lengths are in blocks of 16 tokens."""

    workers: int
    waves: int
    shared: int
    own: int
    output_tokens: int

    def pool(self, cache: str) -> int:
        """In tokens: room for three prefixes, or for all within the share that may be pinned."""
        if cache == "resident":
            return 16 * 32 * (self.shared + 4 * self.own)
        return 16 * 3 * (self.shared + 8 * self.own)

    @property
    def step_tokens(self) -> int:
        return 16 * self.shared

    def traces(self, cache: str) -> tuple[Trace, Trace]:
        """One request of each group to warm up, and the waves, whose groups are those or new ones.

        All come at once, with values that are exponential with a mean of one credit. Two steps of
        other work go ahead, so that the waves are queued when the first round closes.
        """
        draws, groups, own = random.Random(0), range(GROUPS * self.workers), count(-1, -1)

        def row(group: int, tenant: str = "", value: int = 0) -> Row:
            blocks = [*range(group * self.shared, (group + 1) * self.shared)]
            blocks += [next(own) for _ in range(self.own)]
            return Row(0, 16 * len(blocks), self.output_tokens, blocks, tenant, value)

        unused = (self.waves + 1) * len(groups)
        rows = [row(unused + i) for i in range(LOW_STEPS * self.workers)]
        for wave, member, group in product(range(1, self.waves + 1), range(MEMBERS), groups):
            value = round(MICRO * draws.expovariate(1))
            new = wave * len(groups) if cache in ("tight", "scattered") else 0
            tenant = draws.randrange(MEMBERS) if cache == "scattered" else member
            rows.append(row(group + new, f"t{tenant}", value))
        return Trace(list(map(row, groups)), 16), Trace(rows, 16)


def engine_options(contender: str, options: EngineOptions) -> EngineOptions:
    """First come, first served holds in the worker too."""
    return replace(options, batching="fcfs") if contender == "fcfs" else options


class Judge(Dispatcher):
    """A dispatcher that notes the step in which each request's first token came."""

    def __init__(self, contender: str) -> None:
        super().__init__(replace(CONTENDERS[contender], max_queue=10**6))
        self._sorts, self._step = contender == SORTED, 0
        self._values: dict[Ticket, int] = {}
        self._first_steps: dict[Ticket, int] = {}

    def submit(self, ticket: Ticket) -> None:
        self._values.setdefault(ticket, ticket.bid)
        super().submit(ticket)

    def order(self, members: list[Ticket], worker: WorkerView) -> list[OrderedTicket]:
        if self._sorts:
            return list(map(OrderedTicket, sorted(members, key=lambda x: -x.bid)))
        return super().order(members, worker)

    def start(self, ticket: Ticket) -> None:
        self._first_steps[ticket] = self._step
        super().start(ticket)

    def end(self, ticket: Ticket) -> None:
        if ticket.stage is Stage.SENT:
            self._first_steps[ticket] = self._step
        super().end(ticket)

    def report(self, worker: WorkerView, load: Load) -> None:
        self._step += 1
        super().report(worker, load)

    def verdict(self) -> dict[str, Any]:
        """Welfare is value times share, summed over the rounds of more than one request. Tokens of
        one step keep their order of dispatch. It is given for each credit of value in those rounds,
        as contenders' rounds differ a little."""
        rounds = defaultdict(list)
        for ticket in sorted(
            self._first_steps, key=lambda x: (self._first_steps[x], x.round.place)
        ):
            if ticket.round.size > 1 and self._values[ticket]:
                rounds[ticket.round.number].append(ticket)
        served = [tickets for tickets in rounds.values() if len(tickets) > 1]
        welfare = sum(
            self._values[ticket] * (len(tickets) - place) / (len(tickets) - 1)
            for tickets in served
            for place, ticket in enumerate(tickets, 1)
        )
        return {
            "welfare": welfare / MICRO,
            "welfare_per_value": welfare / sum(self._values[x] for each in served for x in each),
            "revenue": sum(ticket.round.payment for ticket in self._first_steps) / MICRO,
            "rounds": len(served),
            "mean_round": sum(map(len, served)) / len(served),
        }
