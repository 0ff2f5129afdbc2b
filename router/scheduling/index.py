"""The router's index of the workers' prefix caches.

A worker evicts a prefix only after all that extends it, so a block's hash stands for the blocks
before it too, and a match can be found by bisection. With windows or recurrent layers, a match is
then cut back to where the worker can really go on from.
"""

import itertools
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence

from volery.protos.wire.block_hash import extra_hash, resumable_depth
from volery.protos.wire.frames import CACHES, CacheChanges
from volery.router.scheduling.expected import ExpectedPrompts

_SHARDS = 256  # so that no table is large enough to stall the router when it grows


class PrefixIndex:
    """Who holds each block, by their reports, and who is about to. A worker is a slot number.

    It is of the workers' pools. `tiers` are the same for their host and disk tiers.
    """

    def __init__(self, num_tiers: int = len(CACHES) - 1) -> None:
        self.tiers = [PrefixIndex(0) for _ in range(num_tiers)]
        self.is_used = False  # it has had a block
        self.expected = ExpectedPrompts()
        self._holders: list[dict[int, int]] = [{} for _ in range(_SHARDS)]  # a bit for each slot
        self._slots: set[int] = set()
        self._resume_blocks: dict[int, int] = {}  # by slot, where it is not 0

    def held(self, hashes: Sequence[int]) -> Iterable[tuple[int, Iterable[int]]]:
        """Falling numbers of a prompt's leading blocks, each with slots whose hit is just so
        long."""
        if not self._resume_blocks:
            return self._matches(hashes)
        hits = (
            (self.usable(slot, hashes, depth), (slot,))
            for depth, slots in self._matches(hashes)
            for slot in slots
        )
        return sorted((hit for hit in hits if hit[0]), reverse=True)

    def usable(self, slot: int, hashes: Sequence[int], depth: int) -> int:
        """The hit at a worker that holds `depth` of the blocks."""

        def has_extra(i: int) -> bool:
            name = extra_hash(hashes[i])
            return bool(self._holders[name % _SHARDS].get(name, 0) >> slot & 1)

        return resumable_depth(depth, self._resume_blocks.get(slot, 0), has_extra)

    def _matches(self, hashes: Sequence[int]) -> Iterator[tuple[int, Iterable[int]]]:
        """The search goes only as far as it is read. It gallops, as the next answer is often
        near."""
        shards, depth, seen = self._holders, len(hashes), 0

        def no_others(block: int) -> bool:
            return shards[block % _SHARDS].get(block, 0) | seen == seen

        while depth:
            step = 2 if seen else depth + 1
            while step <= depth and no_others(hashes[depth - step]):
                depth, step = depth - step, 2 * step
            if depth := bisect_left(hashes, True, max(depth - step + 1, 0), depth, key=no_others):
                holders = shards[hashes[depth - 1] % _SHARDS].get(hashes[depth - 1], 0)
                yield depth, _slots(holders & ~seen)
                seen, depth = seen | holders, depth - 1

    def open_slot(self, resume_blocks: int) -> int:
        self._slots.add(slot := next(x for x in itertools.count() if x not in self._slots))
        if resume_blocks:
            self._resume_blocks[slot] = resume_blocks
        return slot

    def close_slot(self, slot: int) -> None:
        self._slots.remove(slot)
        self._resume_blocks.pop(slot, None)

    def flip(self, slot: int, blocks: Collection[int]) -> None:
        """Each block was held by the slot and no longer is, or the reverse."""
        bit, self.is_used = 1 << slot, self.is_used or bool(blocks)
        for block in blocks:
            shard = self._holders[block % _SHARDS]
            if (holders := shard.setdefault(block, 0)) == bit:
                del shard[block]
            else:
                shard[block] = holders ^ bit if holders else bit  # most share this one integer


class WorkerIndex:
    """One worker's part of the index. `held` never outgrows the worker's own index."""

    def __init__(self, index: PrefixIndex, resume_blocks: int = 0) -> None:
        self.slot = index.open_slot(resume_blocks)
        self.held: dict[int, None] = {}  # not a set, which the garbage collector would walk
        self.expected = index.expected
        self._index = index
        self._serial: int | None = None  # of the last changes; None while a snapshot is awaited

    def apply(self, changes: CacheChanges) -> bool:
        """Returns False, once, if changes were missed. The caller must then ask for a snapshot."""
        if changes.whole:
            self._clear()
        elif self._serial is None:
            return True
        elif changes.serial != self._serial + 1:
            self._clear()
            return False
        self._serial = changes.serial
        stored = dict.fromkeys(x for x in array("Q", changes.stored) if x not in self.held)
        evicted = [x for x in array("Q", changes.evicted) if self.held.pop(x, 0) is None]
        self.held |= stored
        self._index.flip(self.slot, [*stored, *evicted])
        return True

    def match(self, hashes: Sequence[int]) -> int:
        """How many of a prompt's leading blocks the worker has, or is about to have."""
        held = bisect_left(hashes, True, key=lambda block: block not in self.held)
        held = self._index.usable(self.slot, hashes, held)
        return max([held, *(n for n, slots in self.expected.along(hashes) if self.slot in slots)])

    def can_resume(self, hashes: Sequence[int], depth: int) -> bool:
        """Whether it can go on from just so many blocks of a prompt, given that it has them."""
        return self._index.usable(self.slot, hashes, depth) == depth

    def close(self) -> None:
        """It must be expecting nothing."""
        self._clear()
        self._index.close_slot(self.slot)

    def _clear(self) -> None:
        self._index.flip(self.slot, self.held)
        self._serial, self.held = None, {}


def _slots(mask: int) -> Iterator[int]:
    while mask:
        yield (slot := mask.bit_length() - 1)
        mask ^= 1 << slot
