"""One worker's queue in the router, which goes out a round at a time.

The backlog waits here and not at the worker, so that it can still be put in order, or moved to
another worker. On a quiet cluster every round is one request, sent at once.
"""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from volery.router.desk import Ticket

# A round closes when the worker has less than both of these left to start. The second holds back
# short prompts from a worker whose batch or pool is full.
LOW_STEPS = 2
LOW_REQUESTS = 32


class Lane:
    def __init__(self) -> None:
        self._queued: dict[Ticket, None] = {}  # oldest first
        self.sent: dict[Ticket, None] = {}  # and not yet started
        self.sent_tokens = 0

    def __len__(self) -> int:
        return len(self._queued)

    def newest_first(self) -> Iterator["Ticket"]:
        return reversed(self._queued)

    def add(self, ticket: "Ticket") -> None:
        self._queued[ticket] = None

    def remove(self, ticket: "Ticket") -> None:
        if ticket in self.sent:
            del self.sent[ticket]
            self.sent_tokens -= ticket.uncached_tokens
        else:
            del self._queued[ticket]

    def runs_low(self, step_tokens: int, begun_tokens: int) -> bool:
        """`begun_tokens` are those of the sent requests that the worker has already taken on."""
        unstarted = self.sent_tokens - begun_tokens
        return len(self.sent) < LOW_REQUESTS and unstarted < LOW_STEPS * step_tokens

    def close_round(self, size: int) -> list["Ticket"]:
        """The round's members, oldest first. They count as sent."""
        members = list(islice(self._queued, size))
        for ticket in members:
            del self._queued[ticket]
            self.sent[ticket] = None
            self.sent_tokens += ticket.uncached_tokens
        return members
