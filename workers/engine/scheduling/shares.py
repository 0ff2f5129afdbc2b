"""Who holds how much of the running batch, and who must give way.

A sequence's *owner* is its tenant or, where there are no tenants, its request. An owner is above
its share when it runs at least two sequences more than another that wants a place. Nothing changes
while the batch has room, so a lone caller gets all of it. Background sequences have no share.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from volery.workers.kv.sequence import Sequence

# A request with no tenant keeps this part of the batch, so that small values of `n` are not split.
KEPT_BY_A_REQUEST = 1 / 16


@dataclass(slots=True)
class _Owner:
    """Its sequences, oldest first, each with when it began to run or to wait."""

    is_tenant: bool
    running: OrderedDict[Sequence, float] = field(default_factory=OrderedDict)
    waiting: OrderedDict[Sequence, float] = field(default_factory=OrderedDict)


class FairShares:
    def __init__(self, clock: Callable[[], float] = lambda: 0, wait_s: float = math.inf) -> None:
        """A sequence waits for `wait_s` before it claims a place, and runs for as long before it
        can lose one. Traffic that turns over faster keeps the order that its queue gave it."""
        self._clock, self._wait_s = clock, wait_s
        self._owners: dict[str, _Owner] = {}
        self._running_owners: dict[str, _Owner] = {}
        self._num_running = 0

    def wait(self, sequence: Sequence) -> None:
        """It has arrived, or has been preempted."""
        if sequence.precedence.background:
            return
        self.remove(sequence)
        owner = self._owners.setdefault(sequence.owner, _Owner(sequence.has_tenant))
        owner.waiting[sequence] = self._clock()

    def start(self, sequence: Sequence) -> None:
        owner = self._running_owners[sequence.owner] = self._owners[sequence.owner]
        del owner.waiting[sequence]
        owner.running[sequence] = self._clock()
        self._num_running += 1

    def remove(self, sequence: Sequence) -> None:
        if not (owner := self._owners.get(sequence.owner)):
            return
        owner.waiting.pop(sequence, None)
        self._num_running -= owner.running.pop(sequence, None) is not None
        if not owner.running:
            self._running_owners.pop(sequence.owner, None)
            if not owner.waiting:
                del self._owners[sequence.owner]

    def contested_share(self) -> int:
        """The most sequences that one owner runs, if it would give way to a newcomer and somebody
        has waited long enough to claim a place. Else 0."""
        holder = self._holder_above(0)
        return len(holder.running) if holder and self._neediest() else 0

    def claimant(self) -> Sequence | None:
        """The waiting sequence that is owed the next place in a full batch."""
        if self._holder_above(0) and (owner := self._neediest()):
            return next(iter(owner.waiting)) if self._holder_above(len(owner.running)) else None
        return None

    def gives_way_to(self, sequence: Sequence) -> Sequence | None:
        """The youngest sequence of an owner that is above its share beside this one's."""
        holder = self._holder_above(len(self._owners[sequence.owner].running))
        return next(reversed(holder.running)) if holder else None

    def has_had_its_turn(self, sequence: Sequence) -> bool:
        return self._owners[sequence.owner].running[sequence] + self._wait_s <= self._clock()

    def _holder_above(self, num_running: int) -> _Owner | None:
        if self._num_running == len(self._running_owners):  # each runs just one
            return None
        largest = max(self._running_owners.values(), key=lambda owner: len(owner.running))
        kept = 0 if largest.is_tenant else KEPT_BY_A_REQUEST * self._num_running
        return largest if len(largest.running) > max(num_running + 1, kept) else None

    def _neediest(self) -> _Owner | None:
        """Of those that have waited long enough, the first that runs the fewest."""
        due = self._clock() - self._wait_s
        overdue = (
            x for x in self._owners.values() if next(iter(x.waiting.values()), math.inf) <= due
        )
        return min(overdue, key=lambda owner: len(owner.running), default=None)
