"""The KV pool's accounts, and the prefix cache. No tensors: a block is a number.

Every block is in exactly one state:

    in use  one or more sequences hold it
    cached  nobody holds it, but its contents can be found; evicted least recently used first
    blank   nobody holds it, and it has no contents

A sequence lets go of its blocks last first, so a prefix outlives whatever extends it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Reversible
from dataclasses import dataclass

from volery.protos.wire.block_hash import block_hash, root_hash
from volery.protos.wire.frames import CacheChanges
from volery.workers.kv.sequence import Sequence


@dataclass(eq=False, slots=True)
class _Prefix:
    """A full block's tokens, after everything before them."""

    hash: int
    parent: "_Prefix | bytes"  # the namespace, for a first block
    token_ids: "array[int]"
    block_ids: list[int]  # more than one if running sequences computed the same thing


class BlockManager:
    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        hash_block: "Callable[[int, array[int]], int]" = block_hash,
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._hash_block = hash_block
        self._holders = [0] * num_blocks
        self._contents: list[_Prefix | None] = [None] * num_blocks
        self._index: dict[int, _Prefix] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._blank = list(reversed(range(num_blocks)))
        # What the index has gained and lost since `take_changes`. Neither outgrows the pool.
        self._stored: set[int] = set()
        self._evicted: set[int] = set()
        self._serial = 0

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_in_use(self) -> int:
        return self.num_blocks - self._num_free

    @property
    def _num_free(self) -> int:
        return len(self._blank) + len(self._cached)

    def take_changes(self) -> CacheChanges | None:
        """How the set of blocks that can be found has changed since the last call."""
        if not self._stored and not self._evicted:
            return None
        stored, evicted = (array("Q", hashes).tobytes() for hashes in (self._stored, self._evicted))
        self._stored, self._evicted, self._serial = set(), set(), self._serial + 1
        return CacheChanges(self._serial, stored, evicted)

    def prompt_hashes(self, sequence: Sequence) -> list[int]:
        """The hash of each full block of the prompt."""
        count = sequence.num_prompt_tokens // self.block_size
        self._hash_up_to(sequence, count)
        return sequence.block_hashes[:count]

    def num_cached_tokens(self, sequence: Sequence) -> int:
        """What `admit` would find now."""
        return len(self._find_prefix(sequence)) * self.block_size

    def can_admit(self, sequence: Sequence) -> bool:
        return self._fits(sequence, self._find_prefix(sequence))

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence its longest cached prefix and room for its other tokens, or nothing."""
        hits = self._find_prefix(sequence)
        if not self._fits(sequence, hits):
            return False
        self._hold(hits)
        sequence.block_ids.extend(hits)
        sequence.num_published = len(hits)
        sequence.num_computed = len(hits) * self.block_size
        return self.grow(sequence)

    def pin(self, sequence: Sequence) -> list[int]:
        """Hold what is cached of a waiting sequence's `pinned_blocks`, until `let_go`."""
        self._hold(blocks := self._find_prefix(sequence)[: sequence.pinned_blocks])
        return blocks

    def grow(self, sequence: Sequence) -> bool:
        """Make room for all of a sequence's tokens, or return False and change nothing."""
        missing = self._blocks_for(sequence.num_tokens) - len(sequence.block_ids)
        if missing > self._num_free:
            return False
        for _ in range(missing):
            block = self._blank.pop() if self._blank else self._evict()
            self._holders[block] = 1
            sequence.block_ids.append(block)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Let others find the blocks that the sequence has filled, or is scheduled to fill.

        Not waiting for the step is safe, as each layer writes all of a step's KV before it reads
        any. It is what makes requests that arrive together compute a cold prefix once.
        """
        full = min(sequence.num_computed, len(sequence.token_ids)) // self.block_size
        for i in range(sequence.num_published, full):
            parent = self._contents[sequence.block_ids[i - 1]] if i else sequence.namespace
            assert parent is not None
            prefix = self._look_up(sequence, i, parent)
            if prefix is None:
                prefix = _Prefix(sequence.block_hashes[i], parent, self._tokens(sequence, i), [])
                if self._index.setdefault(prefix.hash, prefix) is prefix:  # else a collision
                    _note(prefix.hash, self._stored, self._evicted)
            block = sequence.block_ids[i]
            self._contents[block] = prefix
            prefix.block_ids.append(block)
            if (older := prefix.block_ids[0]) in self._cached:  # this copy takes its place
                del self._cached[older]
                self._blank.append(self._forget(older))
            sequence.num_published = i + 1

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)  # a decoding sequence publishes a block only as it opens the next
        self.let_go(sequence.block_ids)
        del sequence.block_ids[:]
        sequence.num_computed = sequence.num_published = 0

    def let_go(self, blocks: Reversible[int]) -> None:
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            prefix = self._contents[block]
            if prefix and len(prefix.block_ids) == 1 and self._index.get(prefix.hash) is prefix:
                self._cached[block] = None
            else:  # partly filled, or a copy of a block that is still in use
                self._blank.append(self._forget(block))

    def _fits(self, sequence: Sequence, hits: list[int]) -> bool:
        revived = sum(not self._holders[block] for block in hits)
        return self._blocks_for(sequence.num_tokens) - len(hits) + revived <= self._num_free

    def _hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] += 1

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        hits = []
        parent: _Prefix | bytes = sequence.namespace
        for i in range(sequence.num_skippable // self.block_size):
            prefix = self._look_up(sequence, i, parent)
            if prefix is None:
                break
            hits.append(prefix.block_ids[0])
            parent = prefix
        return hits

    def _look_up(self, sequence: Sequence, i: int, parent: _Prefix | bytes) -> _Prefix | None:
        """The hash finds a candidate; its parent and its tokens decide."""
        if i == len(sequence.block_hashes):
            self._hash_up_to(sequence, i + 1)
        prefix = self._index.get(sequence.block_hashes[i])
        if prefix and prefix.parent == parent and prefix.token_ids == self._tokens(sequence, i):
            return prefix
        return None

    def _hash_up_to(self, sequence: Sequence, count: int) -> None:
        hashes, size = sequence.block_hashes, self.block_size
        last = hashes[-1] if hashes else root_hash(sequence.namespace)
        for at in range(len(hashes) * size, count * size, size):
            hashes.append(last := self._hash_block(last, sequence.token_ids[at : at + size]))

    def _evict(self) -> int:
        return self._forget(self._cached.popitem(last=False)[0])

    def _forget(self, block: int) -> int:
        if prefix := self._contents[block]:
            self._contents[block] = None
            prefix.block_ids.remove(block)
            if not prefix.block_ids and self._index.get(prefix.hash) is prefix:
                del self._index[prefix.hash]
                _note(prefix.hash, self._evicted, self._stored)
        return block

    def _tokens(self, sequence: Sequence, i: int) -> "array[int]":
        return sequence.token_ids[i * self.block_size : (i + 1) * self.block_size]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


def _note(block_hash: int, changes: set[int], opposite: set[int]) -> None:
    if block_hash in opposite:
        opposite.remove(block_hash)
    else:
        changes.add(block_hash)
