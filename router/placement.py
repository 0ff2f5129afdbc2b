"""Chooses the worker for a request."""

import math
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
        fastest, tokens, miss = _fastest(desks), ticket.prompt_tokens, self.MISS_WEIGHT
        recent, index, hashes = self.RECENT_WEIGHT, self._index, ticket.hashes
        best, lowest, least_work, by_slot = desks[0], math.inf, math.inf, {}
        for desk in desks:
            by_slot[desk.slot] = desk
            if (work := desk.open_tokens + recent * desk.recent_tokens) < least_work:
                least_work = work
            if (cost := (work + tokens) / (desk.speed or fastest)) < lowest:
                best, lowest = desk, cost
        lowest = lowest * fastest + miss * tokens
        for matches in (index.expected.along(hashes)[::-1], index.held(hashes)):
            for blocks, slots in matches:
                missed = tokens - blocks * ticket.block_size
                if least_work + (1 + miss) * missed >= lowest:
                    break
                for desk in filter(None, map(by_slot.get, slots)):
                    work = desk.open_tokens + recent * desk.recent_tokens + missed
                    if (cost := work * fastest / (desk.speed or fastest) + miss * missed) < lowest:
                        best, lowest = desk, cost
        return best

    def should_move(self, ticket: Ticket, behind_tokens: int, idle: Desk) -> bool:
        fastest = _fastest((ticket.desk, idle))

        def cost(desk: Desk, missed: int, not_ahead: int) -> float:
            work = (
                desk.open_tokens - not_ahead + self.RECENT_WEIGHT * (desk.recent_tokens - not_ahead)
            )
            return (work + missed) * fastest / (desk.speed or fastest) + self.MISS_WEIGHT * missed

        staying = cost(ticket.desk, ticket.uncached_tokens, ticket.work_tokens + behind_tokens)
        return cost(idle, idle.uncached_tokens(ticket), 0) < staying


def _fastest(desks: Sequence[Desk]) -> float:
    """A worker that is not yet measured counts as this fast, so that it gets work."""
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
