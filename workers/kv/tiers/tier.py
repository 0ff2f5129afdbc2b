"""The accounts of one tier: which blocks and extras it has, and which go next.

Entries form a tree, as prefixes do, and only a leaf is evicted. So a prefix outlives all that
extends it, and using a conversation need only mark its last block.
"""

import heapq
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from volery.protos.wire.frames import Place
from volery.workers.kv.changes import ChangeLog

_SAME_HEIR_ENTRIES = 64  # a branch of no more stays with the prefix that it grows from


class Label(NamedTuple):
    """What a block or an extra is. See block_hash.block_key."""

    key: bytes
    parent: bytes  # empty for a first block
    name: int  # that routers know it by
    size: int  # in pages


class State(Enum):
    EMPTY = auto()  # it is gone, or stays only for its children's sake
    COMING = auto()
    READY = auto()


@dataclass(eq=False, slots=True)
class Entry:
    label: Label
    parent: "Entry | None" = None
    slots: Sequence[int] = ()  # the tier's own pages; they are reused once it is not READY
    state: State = State.EMPTY
    num_children: int = 0
    used: int = 0
    is_queued: bool = False


class Tier:
    """Other threads may read `entries`, and call `share_out`."""

    def __init__(self, place: Place, num_slots: int) -> None:
        self.num_slots = num_slots
        self.entries: dict[bytes, Entry] = {}
        self.changes = ChangeLog(place)
        self.dropped: list[Label] = []  # those that were READY, for whoever must delete them
        self._free: list[int] = []
        self._num_touched = 0  # slots that have ever been given out
        self._leaves: list[tuple[int, int, Entry]] = []  # a heap; some have changed since
        self._time = itertools.count(1)

    @property
    def num_used(self) -> int:
        return self._num_touched - len(self._free)

    def ready(self, key: bytes) -> Entry | None:
        entry = self.entries.get(key)
        return entry if entry and entry.state is State.READY else None

    def touch(self, key: bytes) -> bool:
        """False unless it is there, or on its way."""
        if (entry := self.entries.get(key)) and entry.state is not State.EMPTY:
            entry.used = next(self._time)
            return True
        return False

    def expect(self, label: Label) -> Entry | None:
        """Room for it, which `settle` must follow. None if its parent is gone, or there is none."""
        if not (entry := self.entries.get(label.key)):
            if not (parent := self.entries.get(label.parent)) and label.parent:
                return None
            entry = self.entries[label.key] = Entry(label, parent)
            if parent:
                parent.num_children += 1
        entry.state, entry.used, entry.slots = State.COMING, next(self._time), ()
        if not self.make_room(size := max(label.size, 1)):
            self.drop(entry)
            return None
        reused = [self._free.pop() for _ in range(min(size, len(self._free)))]
        first, self._num_touched = self._num_touched, self._num_touched + size - len(reused)
        entry.slots = (*reused, *range(first, self._num_touched))
        return entry

    def settle(self, entry: Entry, arrived: bool) -> None:
        if not arrived:
            self.drop(entry)
            return
        entry.state = State.READY
        self.changes.add(entry.label.name)
        self._queue(entry)

    def make_room(self, size: int) -> bool:
        while self.num_slots - self.num_used < size and self._leaves:
            used, _, entry = heapq.heappop(self._leaves)
            entry.is_queued = False
            if entry.used > used:
                self._queue(entry)
            elif entry.state is State.READY and not entry.num_children:
                self.drop(entry)
        return self.num_slots - self.num_used >= size

    def drop(self, entry: Entry) -> None:
        if entry.state is State.EMPTY:
            return
        if entry.state is State.READY:
            self.changes.remove(entry.label.name)
            self.dropped.append(entry.label)
        entry.state = State.EMPTY
        self._free += entry.slots
        while entry.state is State.EMPTY and not entry.num_children:
            del self.entries[entry.label.key]
            if not (parent := entry.parent):
                return
            parent.num_children, parent.used = parent.num_children - 1, max(parent.used, entry.used)
            self._queue(entry := parent)

    def share_out(self, heirs: int) -> list[list[Label]]:
        """For each heir, whole conversations, the last used first, and parents before children."""
        shares: list[dict[Entry, None]] = [{} for _ in range(heirs)]
        leaves = [x for x in list(self.entries.values()) if not x.num_children]
        for leaf in sorted(leaves, key=lambda x: -x.used):
            near = list(itertools.islice(_upwards(leaf), _SAME_HEIR_ENTRIES))
            related = (x for x in shares if near[-1].parent and near[-1] in x)
            share = next(related, None) or min(shares, key=len)
            branch = list(_upwards(leaf, until=share))
            share |= dict.fromkeys(reversed(branch))
        return [[x.label for x in share if x.state is State.READY] for share in shares]

    def _queue(self, entry: Entry) -> None:
        if entry.state is State.READY and not (entry.num_children or entry.is_queued):
            entry.is_queued = True
            heapq.heappush(self._leaves, (entry.used, next(self._time), entry))


def _upwards(entry: Entry | None, until: Container[Entry] = ()) -> Iterator[Entry]:
    while entry and entry not in until:
        yield entry
        entry = entry.parent
