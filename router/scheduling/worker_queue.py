"""One worker's queue in the router, which goes out a round at a time.

The backlog waits here and not at the worker, so that it can still be put in order, or moved to
another worker. On a quiet cluster every round is one request, sent at once.

Who is in a round never depends on bids. That keeps the auction truthful, and bounds every wait.
It does depend on prefixes: the worker must keep the order of an auction, so a group that is split
between rounds may have its prefix computed for each.

Rounds are measured in sequences, so a request counts `n` times. If one owner fills the worker's
batch, its queue stands still; an *extra round* then takes those with less past it, so that the
worker can give them their share. Likewise an *express round* takes prompts that are short or cached
past a long, cold one, since the worker can compute them beside it.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial

from volery.protos.api.request import OVERTAKING_RATIO
from volery.router.options import RouterOptions
from volery.router.scheduling.groups import PrefixGroups
from volery.router.scheduling.ticket import Ticket
from volery.router.scheduling.turns import Turns

# A round closes when the worker has less than both of these left to start. The second holds back
# short prompts from a worker whose batch or pool is full.
LOW_STEPS = 2
LOW_SEQUENCES = 32

_REMEMBERED = 256


class WorkerQueue:
    def __init__(self) -> None:
        self._queued: dict[int, Ticket] = {}  # by arrival, oldest first
        self._turns, self._groups = Turns(), PrefixGroups()
        self._tokens = 0
        self._owner_tokens: dict[str, int] = {}
        self._lowest: list[tuple[int, int]] = []  # a heap of bid and minus arrival; some are stale
        self._quickest: list[tuple[int, int]] = []  # likewise, of uncached tokens and arrival
        self.sent: dict[Ticket, None] = {}  # and not yet started
        self.sent_tokens = self._sent_sequences = 0
        self._at_worker: Counter[str] = Counter()  # each owner's sequences, started or not
        self._extra_round: list[Ticket] = []
        self.latest: deque[Ticket] = deque(maxlen=_REMEMBERED)  # in the order that they were sent

    def __len__(self) -> int:
        return len(self._queued)

    def newest_first(self) -> Iterator[Ticket]:
        return reversed(self._queued.values())

    def excess(
        self, options: RouterOptions, tenant: str, coming: int | None = None
    ) -> Ticket | None:
        """The request to shed while the queue, or the tenant's part of it, is over its bounds: the
        lowest bid, and of equal ones the newest. `coming` counts one more of so many tokens.

        One request alone is within any bound.
        """

        def over(requests: int, tokens: int, share: float) -> bool:
            requests, tokens = requests + (coming is not None), tokens + (coming or 0)
            full = requests > options.max_queue * share or tokens > options.max_queue_tokens * share
            return full and requests > 1

        own = self._turns.line(tenant) if tenant else None
        if own and over(len(own), self._owner_tokens[tenant], options.tenant_share):
            return min(reversed(own), key=lambda ticket: ticket.bid)
        if not over(len(self), self._tokens, 1):
            return None
        while -self._lowest[0][1] not in self._queued:
            heapq.heappop(self._lowest)
        return self._queued[-self._lowest[0][1]]

    def add(self, ticket: Ticket) -> None:
        if len(self._lowest) > 2 * len(self._queued):
            self._lowest = sorted((x.bid, -x.assignment.arrival) for x in self._queued.values())
        if len(self._quickest) > 2 * len(self._queued):
            self._quickest = sorted(map(_by_work, self._queued.values()))
        self._queued[ticket.assignment.arrival] = ticket
        self._turns.add(ticket)
        self._groups.add(ticket)
        self._count(ticket.demand.owner, ticket.demand.prompt_tokens)
        heapq.heappush(self._lowest, (ticket.bid, -ticket.assignment.arrival))
        heapq.heappush(self._quickest, _by_work(ticket))

    def remove(self, ticket: Ticket) -> None:
        if ticket in self.sent:
            del self.sent[ticket]
            self.sent_tokens -= ticket.assignment.uncached_tokens
            self._sent_sequences -= ticket.demand.choices
            return
        del self._queued[ticket.assignment.arrival]
        self._turns.remove(ticket)
        self._groups.remove(ticket)
        self._count(ticket.demand.owner, -ticket.demand.prompt_tokens)
        if not self._turns.line(ticket.demand.owner):
            del self._owner_tokens[ticket.demand.owner]

    def hand_over(self, ticket: Ticket) -> None:
        self.remove(ticket)
        self.sent[ticket] = None
        self.sent_tokens += ticket.assignment.uncached_tokens
        self._sent_sequences += ticket.demand.choices
        self.count_at_worker(ticket, 1)

    def count_at_worker(self, ticket: Ticket, sign: int) -> None:
        if ticket.demand.owner:
            self._at_worker[ticket.demand.owner] += sign * ticket.demand.choices
            if not self._at_worker[ticket.demand.owner]:
                del self._at_worker[ticket.demand.owner]

    def runs_low(self, step_tokens: int, tokens_aside: int, sequences_aside: int = 0) -> bool:
        """Those set aside have been sent, and the worker has begun them or cannot."""
        tokens, sequences = self.sent_tokens - tokens_aside, self._sent_sequences - sequences_aside
        return sequences < LOW_SEQUENCES and tokens < LOW_STEPS * step_tokens

    def close_round(self, size: int, fair: bool) -> list[Ticket]:
        """The round's members, oldest first, which now count as sent. The last may pass `size`.

        If it is `fair`, owners take places in turn, and the next round goes on where this stopped.
        """
        members = self._take_by_prefix(size) if fair else self._take_oldest(size)
        return sorted(members, key=lambda ticket: ticket.assignment.arrival)

    def close_extra_round(self, largest_share: int) -> list[Ticket]:
        """Those that the owner of `largest_share` sequences would give way to, up to half of that.

        It is empty until all of the last one have started.
        """
        if any(ticket in self.sent for ticket in self._extra_round):
            return []
        members, size = [], largest_share // 2
        owners = deque(self._turns)
        while size > 0 and owners:
            owner = owners.popleft()
            if (line := self._turns.line(owner)) and self._at_worker[owner] + 1 < largest_share:
                members.append(ticket := self._take(next(iter(line))))
                size -= ticket.demand.choices
                owners.append(owner)
        self._extra_round = sorted(members, key=lambda ticket: ticket.assignment.arrival)
        return self._extra_round

    def close_express_round(self, size: int, step_tokens: int) -> list[Ticket]:
        """The quickest, while a long prompt has been sent and has not started. Beside such
        prompts, the worker is kept no fuller than usual."""
        if self.sent_tokens <= (low := LOW_STEPS * step_tokens) or len(self.sent) >= LOW_SEQUENCES:
            return []
        sent = [ticket.assignment.uncached_tokens for ticket in self.sent]
        most = max(sent) // OVERTAKING_RATIO if max(sent) > low else 0
        members, room = [], low - sum(tokens for tokens in sent if tokens <= most)
        while self._quickest and self._quickest[0][0] <= most and room > 0 and size > 0:
            tokens, arrival = heapq.heappop(self._quickest)
            if ticket := self._queued.get(arrival):
                members.append(self._take(ticket))
                room, size = room - tokens, size - ticket.demand.choices
        return sorted(members, key=lambda ticket: ticket.assignment.arrival)

    def _take_oldest(self, size: int) -> Iterator[Ticket]:
        while size > 0 and self._queued:
            yield (ticket := self._take(next(iter(self._queued.values()))))
            size -= ticket.demand.choices

    def _take_by_prefix(self, size: int) -> Iterator[Ticket]:
        """Each request whose turn it is brings its group. The round ends short rather than split
        a group of up to half its size. A larger one repays the cost of being split."""
        room, searched = size, set[int]()
        may_join = partial(self._turns.may_go_early, round_size=size)
        while self._queued:
            first = self._turns.next()
            if any(room < n <= size / 2 for n in self._groups.sizes(first)):
                return
            for ticket in self._groups.gather(first, may_join, searched):
                self._turns.charge(ticket.demand.owner)
                self.hand_over(ticket)
                yield ticket
                if (room := room - ticket.demand.choices) <= 0:
                    return

    def _take(self, ticket: Ticket) -> Ticket:
        self._turns.move_to_end(ticket.demand.owner)
        self.hand_over(ticket)
        return ticket

    def _count(self, owner: str, tokens: int) -> None:
        self._tokens += tokens
        self._owner_tokens[owner] = self._owner_tokens.get(owner, 0) + tokens


def _by_work(ticket: Ticket) -> tuple[int, int]:
    placed = ticket.assignment
    return ticket.demand.prompt_tokens if placed.follows else placed.uncached_tokens, placed.arrival
