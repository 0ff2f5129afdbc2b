"""The owners of a queue's requests, who take the places of a round in turn.

An owner may take a place early. It then owes that place, and misses a later turn for it.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from volery.router.scheduling.ticket import Ticket

# The bounds on going early, in rounds' worth of requests. They keep every wait finite.
OWED_BY_ONE = 0.25
OWED_BY_ALL = 2
LOOK_AHEAD = 4  # arrivals in the queue, from the oldest request of the same owner


@dataclass(slots=True)
class _Owner:
    line: OrderedDict[Ticket, int] = field(default_factory=OrderedDict)  # numbered, oldest first
    owed: int = 0


class Turns:
    """The first owner always has a request waiting, and owes nothing."""

    def __init__(self) -> None:
        self._owners: OrderedDict[str, _Owner] = OrderedDict()  # with requests, or with a debt
        self._numbers = count()
        self._owed = 0

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def line(self, name: str) -> dict[Ticket, int]:
        """The owner's requests, oldest first."""
        return owner.line if (owner := self._owners.get(name)) else {}

    def next(self) -> Ticket:
        """The oldest request of the owner whose turn it is."""
        return next(iter(next(iter(self._owners.values())).line))

    def add(self, ticket: Ticket) -> None:
        if (name := ticket.demand.owner) not in self._owners:
            self._owners[name] = _Owner()
        self._owners[name].line[ticket] = next(self._numbers)

    def remove(self, ticket: Ticket) -> None:
        owner = self._owners[ticket.demand.owner]
        del owner.line[ticket]
        self._forget_if_done(ticket.demand.owner)
        self._settle()

    def may_go_early(self, ticket: Ticket, round_size: int) -> bool:
        owner = self._owners[ticket.demand.owner]
        return (
            owner.owed + 1 <= OWED_BY_ONE * round_size
            and self._owed < OWED_BY_ALL * round_size
            and owner.line[ticket] - next(iter(owner.line.values())) < LOOK_AHEAD * round_size
        )

    def charge(self, name: str) -> None:
        """One place, in its turn or before it."""
        self._owners[name].owed += 1
        self._owed += 1
        self._settle()

    def move_to_end(self, name: str) -> None:
        self._owners.move_to_end(name)
        self._settle()

    def _settle(self) -> None:
        while self._owners:
            name, owner = next(iter(self._owners.items()))
            if not owner.owed:
                return
            owner.owed -= 1
            self._owed -= 1
            self._owners.move_to_end(name)
            self._forget_if_done(name)

    def _forget_if_done(self, name: str) -> None:
        if not (self._owners[name].line or self._owners[name].owed):
            del self._owners[name]
