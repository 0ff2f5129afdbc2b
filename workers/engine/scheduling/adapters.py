"""Which adapters have a slot on the device, and which sequences wait for one.

A sequence holds its adapter's slot from before it joins the queue until it ends, so the rest of the
scheduler never waits for an adapter. An idle adapter gives up its slot. While none is idle and some
sequence waits, the least used one takes no new sequences, and so becomes idle.

A background sequence only borrows a slot, and only while it runs. To the others that slot is idle.
"""

from collections import Counter, OrderedDict

from volery.workers.kv.sequence import Sequence


class AdapterSlots:
    def __init__(self, count: int = 0) -> None:
        self.digests: tuple[str, ...] = ()  # of those that have slots
        self._count = count
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest; the last used is last
        self._users: Counter[str] = Counter()
        self._borrowers: Counter[str] = Counter()
        self._waiting: dict[str, dict[Sequence, None]] = {}  # the longest waiting adapter first
        self._closing = ""
        self._unloaded: dict[int, str] = {}

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def acquire(self, sequence: Sequence) -> bool:
        """If it returns False, the sequence waits until `release` returns it."""
        if not (adapter := sequence.adapter) or sequence.precedence.background:
            return True
        if (adapter in self._users and adapter != self._closing) or len(self._users) < self._count:
            self._give(sequence)
            return True
        self._waiting.setdefault(adapter, {})[sequence] = None
        self._close_one()
        return False

    def release(self, sequence: Sequence) -> list[Sequence]:
        """It has ended or been cancelled. Returns those that have a slot as a result."""
        if not (adapter := sequence.adapter):
            return []
        if sequence.precedence.background:
            self.give_back(sequence)
            return []
        if sequence.adapter_slot >= 0:
            sequence.adapter_slot = -1
            self._users -= Counter([adapter])
            self._slots.move_to_end(adapter)
        elif sequence in (own := self._waiting.get(adapter, {})):
            del own[sequence]
            if not own:
                del self._waiting[adapter]
        freed: list[Sequence] = []
        while self._waiting and (
            len(self._users) < self._count or self._waiting.keys() <= self._users.keys()
        ):
            for waiter in self._waiting.pop(next(iter(self._waiting))):
                self._give(waiter)
                freed.append(waiter)
        if freed or not self._waiting:
            self._closing = ""
        self._close_one()
        return freed

    def has_slot_for(self, sequence: Sequence) -> bool:
        """Whether a queued sequence can start, and take no slot from a running one."""
        if not sequence.adapter or sequence.adapter in self._slots:
            return True
        return len(self._users.keys() | self._borrowers.keys()) < self._count

    def lend(self, sequence: Sequence) -> None:
        if sequence.adapter:
            self._give(sequence)

    def give_back(self, sequence: Sequence) -> None:
        if sequence.adapter_slot >= 0:
            sequence.adapter_slot = -1
            self._borrowers -= Counter([sequence.adapter])
            if sequence.adapter in self._slots:
                self._slots.move_to_end(sequence.adapter)

    def has_lost_slot(self, sequence: Sequence) -> bool:
        """A borrower that has must not be in another step."""
        return self._slots.get(sequence.adapter, -1) != sequence.adapter_slot

    def take_unloaded(self) -> dict[int, str]:
        """The adapters to put in their slots before the next step."""
        due = {i: x for i, x in self._unloaded.items() if x in self._users or x in self._borrowers}
        for slot in due:
            del self._unloaded[slot]
        return due

    def _close_one(self) -> None:
        if self._waiting and not self._closing:
            self._closing = min(self._users, key=self._users.__getitem__)

    def _give(self, sequence: Sequence) -> None:
        if (adapter := sequence.adapter) not in self._slots:
            if (slot := len(self._slots)) == self._count:
                idle = (x for x in self._slots if x not in self._users)
                slot = self._slots.pop(min(idle, key=self._borrowers.__getitem__))
            self._slots[adapter], self._unloaded[slot] = slot, adapter
            self.digests = tuple(self._slots)
        holders = self._borrowers if sequence.precedence.background else self._users
        holders[adapter] += 1
        sequence.adapter_slot = self._slots[adapter]
