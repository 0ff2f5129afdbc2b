"""One worker's queue in the router, which goes out a round at a time.

The backlog waits here and not at the worker, so that it can still be put in order, or moved to
another worker. On a quiet cluster every round is one request, sent at once.

Who is in a round never depends on bids. That keeps the auction truthful, and bounds every wait.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from volery.router.desk import Ticket
    from volery.router.options import RouterOptions

# A round closes when the worker has less than both of these left to start. The second holds back
# short prompts from a worker whose batch or pool is full.
LOW_STEPS = 2
LOW_REQUESTS = 32

_REMEMBERED = 256


class Lane:
    def __init__(self) -> None:
        self._queued: dict[int, Ticket] = {}  # by arrival, oldest first
        self._by_tenant: OrderedDict[str, OrderedDict[Ticket, None]] = OrderedDict()  # in turn
        self._tokens = 0
        self._tenant_tokens: dict[str, int] = {}
        self._lowest: list[tuple[int, int]] = []  # a heap of bid and minus arrival; some are stale
        self.sent: dict[Ticket, None] = {}  # and not yet started
        self.sent_tokens = 0
        self.latest: deque[Ticket] = deque(maxlen=_REMEMBERED)  # in the order that they were sent

    def __len__(self) -> int:
        return len(self._queued)

    def newest_first(self) -> Iterator["Ticket"]:
        return reversed(self._queued.values())

    def excess(
        self, options: "RouterOptions", tenant: str, coming: int | None = None
    ) -> "Ticket | None":
        """The request to shed while the queue, or the tenant's part of it, is over its bounds: the
        lowest bid, and of equal ones the newest. `coming` counts one more of so many tokens.

        One request alone is within any bound.
        """

        def over(requests: int, tokens: int, share: float) -> bool:
            requests, tokens = requests + (coming is not None), tokens + (coming or 0)
            full = requests > options.max_queue * share or tokens > options.max_queue_tokens * share
            return full and requests > 1

        own = self._by_tenant.get(tenant) if tenant else None
        if own and over(len(own), self._tenant_tokens[tenant], options.tenant_share):
            return min(reversed(own), key=lambda ticket: ticket.bid)
        if not over(len(self), self._tokens, 1):
            return None
        while -self._lowest[0][1] not in self._queued:
            heapq.heappop(self._lowest)
        return self._queued[-self._lowest[0][1]]

    def add(self, ticket: "Ticket") -> None:
        if len(self._lowest) > 2 * len(self._queued):
            self._lowest = sorted((x.bid, -x.arrival) for x in self._queued.values())
        self._queued[ticket.arrival] = ticket
        self._by_tenant.setdefault(ticket.tenant, OrderedDict())[ticket] = None
        self._count(ticket.tenant, ticket.prompt_tokens)
        heapq.heappush(self._lowest, (ticket.bid, -ticket.arrival))

    def remove(self, ticket: "Ticket") -> None:
        if ticket in self.sent:
            del self.sent[ticket]
            self.sent_tokens -= ticket.uncached_tokens
            return
        del self._queued[ticket.arrival], self._by_tenant[ticket.tenant][ticket]
        self._count(ticket.tenant, -ticket.prompt_tokens)
        if not self._by_tenant[ticket.tenant]:
            del self._by_tenant[ticket.tenant], self._tenant_tokens[ticket.tenant]

    def hand_over(self, ticket: "Ticket") -> None:
        self.remove(ticket)
        self.sent[ticket] = None
        self.sent_tokens += ticket.uncached_tokens

    def runs_low(self, step_tokens: int, begun_tokens: int) -> bool:
        """`begun_tokens` are those of the sent requests that the worker has already taken on."""
        unstarted = self.sent_tokens - begun_tokens
        return len(self.sent) < LOW_REQUESTS and unstarted < LOW_STEPS * step_tokens

    def close_round(self, size: int, fair: bool) -> list["Ticket"]:
        """The round's members, oldest first, which now count as sent.

        If it is `fair`, tenants take places in turn, and the next round goes on where this stopped.
        """
        members: list[Ticket] = []
        for oldest in list(islice(self._queued.values(), size)):
            ticket = next(iter(next(iter(self._by_tenant.values())))) if fair else oldest
            self._by_tenant.move_to_end(ticket.tenant)
            self.hand_over(ticket)
            members.append(ticket)
        return sorted(members, key=lambda ticket: ticket.arrival)

    def _count(self, tenant: str, tokens: int) -> None:
        self._tokens += tokens
        self._tenant_tokens[tenant] = self._tenant_tokens.get(tenant, 0) + tokens
