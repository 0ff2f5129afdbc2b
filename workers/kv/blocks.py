"""The KV pool's accounts, and the prefix cache. No tensors: a block is a page of pages.py.

A sequence lets go of its blocks last first, so a prefix outlives whatever extends it.
"""

from array import array
from collections.abc import Callable, Reversible
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from volery.protos.wire.block_hash import block_hash, root_hash
from volery.protos.wire.frames import CacheChanges
from volery.workers.kv.pages import Pages
from volery.workers.kv.sequence import Sequence


@dataclass(eq=False, slots=True)
class Prefix:
    """A full block's tokens, after everything before them."""

    hash: int
    parent: "Prefix | bytes"  # the namespace, for a first block
    token_ids: "array[int]"
    block_ids: list[int]  # more than one if running sequences computed the same thing


class StateCopy(NamedTuple):
    """Between a running sequence's recurrent state and a snapshot."""

    saves: bool  # else it restores
    slot: int
    pages: list[int]


class BlockManager:
    """For a model whose layers all keep every token's KV. hybrid.py has the others'."""

    resume_blocks = 0  # see block_hash.resumable_depth

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        hash_block: "Callable[[int, array[int]], int]" = block_hash,
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._hash_block = hash_block
        self._pages = Pages(num_blocks)
        self._contents: list[Prefix | None] = [None] * num_blocks
        self._index: dict[int, Prefix] = {}
        # What the index has gained and lost since `take_changes`. Neither outgrows the pool.
        self._stored: set[int] = set()
        self._evicted: set[int] = set()
        self._serial = 0

    @property
    def num_cached(self) -> int:
        return self._pages.num_cached

    @property
    def num_in_use(self) -> int:
        return self._pages.num_in_use

    @property
    def max_length(self) -> int:
        """The longest sequence that fits."""
        return self.num_blocks * self.block_size

    def expect(self, sequence: Sequence) -> None:
        """It waits, until it is admitted or released."""

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to leave it a longer hit."""
        return False

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a step that could compute the sequence up to `end` must stop."""
        return end

    def take_copies(self) -> tuple[StateCopy, ...]:
        """Those to make, in order, after the last step that was scheduled and before the next."""
        return ()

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
        self._start(sequence)
        return self.grow(sequence)

    def pin(self, sequence: Sequence) -> Callable[[], None]:
        """Hold what is cached of a waiting sequence's `pinned_blocks`. The result lets go."""
        self._hold(blocks := self._find_prefix(sequence)[: sequence.pinned_blocks])
        return partial(self._let_go, blocks)

    def grow(self, sequence: Sequence) -> bool:
        """Make room for all of a sequence's tokens, or return False and change nothing."""
        missing = self._blocks_for(sequence.num_tokens) - len(sequence.block_ids)
        if missing > self._pages.num_free:
            return False
        for _ in range(missing):
            sequence.block_ids.extend(self._pages.take(1))
        return True

    def reserve_draft(self, sequence: Sequence, start: int, end: int) -> int:
        """Make what room is free for guesses up to `end`, and return how far that reaches. They
        follow the step that begins at `start`, and `settle_draft` must follow them."""
        while len(sequence.block_ids) * self.block_size < end and self._pages.num_free:
            sequence.block_ids.extend(self._pages.take(1))
        return min(end, len(sequence.block_ids) * self.block_size)

    def settle_draft(self, sequence: Sequence, start: int, right_end: int) -> None:
        """What it has computed beyond `right_end` was for wrong guesses."""
        sequence.num_computed = right_end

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
                prefix = Prefix(sequence.block_hashes[i], parent, self._tokens(sequence, i), [])
                if self._index.setdefault(prefix.hash, prefix) is prefix:  # else a collision
                    self._report(prefix.hash, stored=True)
            block = sequence.block_ids[i]
            self._contents[block] = prefix
            prefix.block_ids.append(block)
            if not self._pages.holders[older := prefix.block_ids[0]]:  # this copy takes its place
                self._free(older)
            sequence.num_published = i + 1

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)  # a decoding sequence publishes a block only as it opens the next
        self._let_go(sequence.block_ids)
        del sequence.block_ids[:]
        sequence.num_computed = sequence.num_published = 0

    def _start(self, sequence: Sequence) -> None:
        """It has been given its hit."""

    def _let_go(self, blocks: Reversible[int]) -> None:
        for block in filter(self._pages.let_go, reversed(blocks)):
            prefix = self._contents[block]
            if prefix and len(prefix.block_ids) == 1 and self._index.get(prefix.hash) is prefix:
                self._pages.cache(block, 1, self._free)
            else:  # partly filled, or a copy of a block that is still in use
                self._free(block)

    def _fits(self, sequence: Sequence, hits: list[int]) -> bool:
        return self._blocks_needed(sequence, hits) <= self._pages.num_free

    def _blocks_needed(self, sequence: Sequence, hits: list[int]) -> int:
        revived = sum(not self._pages.holders[block] for block in hits)
        return self._blocks_for(sequence.num_tokens) - len(hits) + revived

    def _hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._pages.hold(block)

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        hits = []
        parent: Prefix | bytes = sequence.namespace
        for i in range(sequence.num_skippable // self.block_size):
            prefix = self._look_up(sequence, i, parent)
            if prefix is None:
                break
            hits.append(prefix.block_ids[0])
            parent = prefix
        return hits

    def _look_up(self, sequence: Sequence, i: int, parent: Prefix | bytes) -> Prefix | None:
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

    def _free(self, block: int) -> None:
        if prefix := self._contents[block]:
            self._contents[block] = None
            prefix.block_ids.remove(block)
            if not prefix.block_ids and self._index.get(prefix.hash) is prefix:
                self._forget(prefix)
        self._pages.free((block,))

    def _forget(self, prefix: Prefix) -> None:
        del self._index[prefix.hash]
        self._report(prefix.hash, stored=False)

    def _report(self, name: int, stored: bool) -> None:
        changes, opposite = (
            (self._stored, self._evicted) if stored else (self._evicted, self._stored)
        )
        if name in opposite:
            opposite.remove(name)
        else:
            changes.add(name)

    def _tokens(self, sequence: Sequence, i: int) -> "array[int]":
        return sequence.token_ids[i * self.block_size : (i + 1) * self.block_size]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
