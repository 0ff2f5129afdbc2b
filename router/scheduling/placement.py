"""Chooses the worker for a request."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from volery.router.options import PlacementName
from volery.router.scheduling.index import PrefixIndex
from volery.router.scheduling.supply import Holdings, Supply
from volery.router.scheduling.ticket import Ticket
from volery.router.scheduling.worker_view import WorkerView


class Placement(ABC):
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index

    @abstractmethod
    def place(
        self, ticket: Ticket, workers: Sequence[WorkerView], holdings: Holdings
    ) -> WorkerView:
        """The ticket fits each of `workers`."""

    def should_move(
        self,
        ticket: Ticket,
        behind_tokens: int,
        busy: WorkerView,
        idle: WorkerView,
        at_idle: Supply,
    ) -> bool:
        """Whether a ticket that still waits in the router is better off with an idle worker."""
        return False


class LowestCost(Placement):
    """The worker with the lowest expected cost, in tokens of the fastest worker's time:

        (open work + RECENT_WEIGHT * recent work + uncached tokens) * slowness
            + MISS_WEIGHT * uncached tokens

    A miss costs more than its own time: it delays all who come later, and pushes other prefixes out
    of the pool. So a hot prefix spreads only when its queue is several times its length. Recent
    work evens the workers out when there are no queues to do it. A worker that would have to load
    the request's adapter counts as having ADAPTER_TOKENS more work. Each token by which the prompt
    would overflow the pool is work too, as it must wait for running requests to give up so many.
    Background work counts only for a background request, as any other goes ahead of it.

    With tiers, a load adds its time and no more. A fetch also adds FETCH_WEIGHT for each token, as
    it takes the network's time, and room in a second worker's tiers.
    """

    MISS_WEIGHT = 7
    RECENT_WEIGHT = 0.05
    ADAPTER_TOKENS = 2048
    FETCH_WEIGHT = 2

    def place(
        self, ticket: Ticket, workers: Sequence[WorkerView], holdings: Holdings
    ) -> WorkerView:
        """The best worker for a miss, then ever shorter matches for as long as one could win."""
        fastest, tokens, miss = _fastest(workers), ticket.demand.prompt_tokens, self.MISS_WEIGHT
        recent, index, hashes = self.RECENT_WEIGHT, self._index, ticket.demand.hashes
        if holdings:
            return min(workers, key=lambda x: self._cost(ticket, x, holdings.supply(x), fastest))
        best, lowest, least_work, by_slot = workers[0], math.inf, math.inf, {}
        adapter, background = ticket.demand.adapter, ticket.demand.background
        for worker in workers:
            work = worker.open_tokens + recent * worker.recent_tokens
            if background:
                work += worker.background_tokens
            if tokens > worker.free_tokens:
                work += tokens - worker.free_tokens
            if adapter and adapter not in worker.adapters:
                work += self.ADAPTER_TOKENS
            by_slot[worker.slot] = worker, work
            if work < least_work:
                least_work = work
            if (cost := (work + tokens) / (worker.speed or fastest)) < lowest:
                best, lowest = worker, cost
        lowest = lowest * fastest + miss * tokens
        for matches in (index.expected.along(hashes)[::-1], index.held(hashes)):
            for blocks, slots in matches:
                missed = tokens - blocks * ticket.demand.block_size
                if least_work + (1 + miss) * missed >= lowest:
                    break
                for worker, work in filter(None, map(by_slot.get, slots)):
                    slowness = fastest / (worker.speed or fastest)
                    if (cost := (work + missed) * slowness + miss * missed) < lowest:
                        best, lowest = worker, cost
        return best

    def should_move(
        self,
        ticket: Ticket,
        behind_tokens: int,
        busy: WorkerView,
        idle: WorkerView,
        at_idle: Supply,
    ) -> bool:
        fastest, here = _fastest((busy, idle)), Supply(ticket.assignment.uncached_tokens)
        staying = self._cost(ticket, busy, here, fastest, ticket.work_tokens + behind_tokens)
        return self._cost(ticket, idle, at_idle, fastest) < staying

    def _cost(
        self, ticket: Ticket, worker: WorkerView, supply: Supply, fastest: float, not_ahead: int = 0
    ) -> float:
        work = worker.open_tokens - not_ahead + supply.uncached_tokens + supply.loading
        work += self.RECENT_WEIGHT * (worker.recent_tokens - not_ahead)
        if ticket.demand.background:
            work += worker.background_tokens
        own = 0 if not_ahead else ticket.demand.prompt_tokens  # else the worker counts it already
        work += max(own - worker.free_tokens, 0)
        if (adapter := ticket.demand.adapter) and adapter not in worker.adapters:
            work += self.ADAPTER_TOKENS
        harm = self.MISS_WEIGHT * supply.uncached_tokens + self.FETCH_WEIGHT * supply.fetched_tokens
        return work * fastest / (worker.speed or fastest) + harm


def _fastest(workers: Sequence[WorkerView]) -> float:
    """A worker that is not yet measured counts as this fast, so that it gets work."""
    return max([worker.speed for worker in workers]) or 1.0


class RoundRobin(Placement):
    _turn = -1

    def place(
        self, ticket: Ticket, workers: Sequence[WorkerView], holdings: Holdings
    ) -> WorkerView:
        self._turn += 1
        return workers[self._turn % len(workers)]


class LeastLoaded(RoundRobin):
    """The worker with the fewest choices in flight. Equals take turns."""

    def place(
        self, ticket: Ticket, workers: Sequence[WorkerView], holdings: Holdings
    ) -> WorkerView:
        least = min(worker.all_in_flight for worker in workers)
        return super().place(
            ticket, [worker for worker in workers if worker.all_in_flight == least], holdings
        )


PLACEMENTS: dict[PlacementName, type[Placement]] = {
    "prefix": LowestCost,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
}
