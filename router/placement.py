"""Chooses the worker for a request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from volery.router.desk import Desk, Ticket
from volery.router.index import PrefixIndex

PlacementName = Literal["prefix", "round-robin", "least-loaded"]


class Placement(ABC):
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index

    @abstractmethod
    def place(self, ticket: Ticket, desks: Sequence[Desk]) -> Desk:
        """The ticket fits each of `desks`."""

    def should_move(self, ticket: Ticket, behind_tokens: int, idle: Desk) -> bool:
        """Whether a ticket that still waits in the router is better off with an idle worker."""
        return False


class LowestCost(Placement):
    """The worker with the lowest expected cost, in tokens of the fastest worker's time:

        (open work + RECENT_WEIGHT * recent work + uncached tokens) * slowness
            + MISS_WEIGHT * uncached tokens

    A miss costs more than its own time: it delays all who come later, and pushes other prefixes out
    of the pool. So a hot prefix spreads only when its queue is several times its length. Recent
    work evens the workers out when there are no queues to do it.
    """

    MISS_WEIGHT = 7
    RECENT_WEIGHT = 0.05

    def place(self, ticket: Ticket, desks: Sequence[Desk]) -> Desk:
        """The best worker for a miss, then ever shorter matches for as long as one could win."""
        fastest, tokens = _fastest(desks), ticket.prompt_tokens
        costs = self._costs(desks, fastest, tokens)
        best = desks[costs.index(lowest := min(costs))]
        least_work = min([desk.open_tokens for desk in desks])
        unmatched = {desk.slot: desk for desk in desks}
        for blocks, slots in self._index.matches(ticket.hashes):
            missed = tokens - blocks * ticket.block_size
            if least_work + (1 + self.MISS_WEIGHT) * missed >= lowest:
                break
            if holders := [unmatched.pop(slot) for slot in slots if slot in unmatched]:
                costs = self._costs(holders, fastest, missed)
                if min(costs) < lowest:
                    best = holders[costs.index(lowest := min(costs))]
        return best

    def should_move(self, ticket: Ticket, behind_tokens: int, idle: Desk) -> bool:
        fastest, not_ahead = _fastest((ticket.desk, idle)), ticket.work_tokens + behind_tokens
        (staying,) = self._costs([ticket.desk], fastest, ticket.uncached_tokens, not_ahead)
        (moving,) = self._costs([idle], fastest, idle.uncached_tokens(ticket))
        return moving < staying

    def _costs(
        self, desks: Sequence[Desk], fastest: float, missed: int, not_ahead: int = 0
    ) -> list[float]:
        """A worker that is not yet measured counts as the fastest, so that it gets work."""
        recent, penalty = self.RECENT_WEIGHT, self.MISS_WEIGHT * missed
        own = missed - (1 + recent) * not_ahead
        return [
            (x.open_tokens + recent * x.recent_tokens + own) * fastest / (x.speed or fastest)
            + penalty
            for x in desks
        ]


def _fastest(desks: Sequence[Desk]) -> float:
    return max([desk.speed for desk in desks]) or 1.0


class RoundRobin(Placement):
    _turn = -1

    def place(self, ticket: Ticket, desks: Sequence[Desk]) -> Desk:
        self._turn += 1
        return desks[self._turn % len(desks)]


class LeastLoaded(RoundRobin):
    """The worker with the fewest choices in flight. Equals take turns."""

    def place(self, ticket: Ticket, desks: Sequence[Desk]) -> Desk:
        least = min(desk.num_in_flight for desk in desks)
        return super().place(ticket, [desk for desk in desks if desk.num_in_flight == least])


PLACEMENTS: dict[PlacementName, type[Placement]] = {
    "prefix": LowestCost,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
}
