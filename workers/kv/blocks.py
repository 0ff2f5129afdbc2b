"""The KV pool's accounts, and the prefix cache. No tensors: a block is a page of pages.py.

A sequence lets go of its blocks last first, so a prefix outlives whatever extends it.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Reversible
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from volery.protos.wire.block_hash import (
    block_hash,
    block_key,
    extra_hash,
    resumable_depth,
    root_hash,
)
from volery.workers.kv.changes import ChangeLog
from volery.workers.kv.pages import Pages
from volery.workers.kv.sequence import Sequence


@dataclass(eq=False, slots=True)
class Prefix:
    """A full block's tokens, after everything before them."""

    hash: int
    parent: "Prefix | bytes"  # the namespace, for a first block
    token_ids: "array[int]"
    block_ids: list[int]  # more than one if running sequences computed the same thing
    key: bytes = b""  # if there are tiers


@dataclass(eq=False, slots=True)
class Extra:
    """See hybrid.py."""

    pages: list[int]
    prefix: Prefix
    wanted: bool = False


@dataclass(slots=True)
class Landing:
    """The pages that are set aside for a sequence while its prefix is loaded."""

    block_ids: list[int]  # for all of its tokens
    num_hits: int  # those that it had at the start
    extras: dict[int, list[int]] = field(default_factory=dict)  # to be filled, by block
    held_extras: list[Extra] = field(default_factory=list)


class StateCopy(NamedTuple):
    """Between a running sequence's recurrent state and a snapshot."""

    saves: bool  # else it restores
    slot: int
    pages: list[int]


class BlockManager:
    """For a model whose layers all keep every token's KV. hybrid.py has the others'."""

    resume_blocks = 0  # see block_hash.resumable_depth
    block_pages, extra_pages = 1, 0  # that hold a block's KV, and an extra's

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
        self.changes = ChangeLog()  # of the blocks and extras that can be found
        self._fingerprint = b""
        self._used: list[Prefix | Extra] = []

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

    def prompt_hashes(self, sequence: Sequence) -> list[int]:
        """The hash of each full block of the prompt."""
        count = sequence.num_prompt_tokens // self.block_size
        self._hash_up_to(sequence, count)
        return sequence.block_hashes[:count]

    def num_cached_tokens(self, sequence: Sequence) -> int:
        """What `admit` would find now."""
        return len(self._find_prefix(sequence)) * self.block_size

    def likely_depth(
        self, sequence: Sequence, tiers: Items[ChangeLog] = (), raw: bool = False
    ) -> int:
        """Its hit in blocks, here or in these. It goes by names alone, so it is quick and may err.
        If `raw`, a hit needs no extras."""
        self._hash_up_to(sequence, most := sequence.num_skippable // self.block_size)
        hashes, held = sequence.block_hashes, [x.held for x in (self.changes, *tiers)]

        def lacks(name: int) -> bool:
            return not any(name in names for names in held)

        depth, needed = (
            bisect_left(hashes, True, 0, most, key=lacks),
            self.resume_blocks * (not raw),
        )
        return resumable_depth(depth, needed, lambda i: not lacks(extra_hash(hashes[i])))

    def cached_chain(self, sequence: Sequence) -> list[Prefix]:
        """Its leading blocks that are here, with their extras or not."""
        chain = []
        parent: Prefix | bytes = sequence.namespace
        for i in range(sequence.num_skippable // self.block_size):
            if (prefix := self._look_up(sequence, i, parent)) is None:
                break
            chain.append(parent := prefix)
        return chain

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
            self._enter(sequence, sequence.block_ids, i)
            sequence.num_published = i + 1

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)  # a decoding sequence publishes a block only as it opens the next
        if sequence.num_published:
            self._note_use(self._contents[sequence.block_ids[sequence.num_published - 1]])
        self._let_go(sequence.block_ids)
        del sequence.block_ids[:]
        sequence.num_computed = sequence.num_published = 0

    def keep_keys(self, fingerprint: bytes) -> None:
        """For tiers: from now on blocks have keys, and their use is noted."""
        self._fingerprint = fingerprint

    def root_key(self, sequence: Sequence) -> bytes:
        return block_key(self._fingerprint, sequence.namespace)

    @property
    def has_used(self) -> bool:
        return bool(self._used)

    def take_used(self) -> list[Prefix | Extra]:
        """What was computed, loaded or let go of since the last call."""
        used, self._used = self._used, []
        return used

    def pages_of(self, own: Prefix | Extra) -> list[int] | None:
        """None if it has been evicted."""
        assert isinstance(own, Prefix)
        return own.block_ids[: self.block_pages] if own.block_ids else None

    def times_taken(self, pages: Iterable[int]) -> int:
        """For any thread. It grows before one of these pages is given other contents."""
        return sum(map(self._pages.times_taken.__getitem__, pages))

    def begin_load(self, sequence: Sequence, depth: int, extras: list[int]) -> Landing | None:
        """Room for a waiting sequence that will have a hit of `depth` blocks, and for the extras
        of these blocks. `end_load` must follow."""
        hits = [prefix.block_ids[0] for prefix in self.cached_chain(sequence)[:depth]]
        if self._blocks_needed(sequence, hits) > self._pages.num_free:
            return None
        return self._set_aside(sequence, hits)

    def end_load(self, sequence: Sequence, landing: Landing, depth: int, extras: list[int]) -> None:
        """So many blocks are whole, and the extras of these. They join the cache."""
        for i in range(landing.num_hits, depth):
            self._enter(sequence, landing.block_ids, i)
        self._land_extras(landing, [i for i in extras if i < depth])
        self._let_go(landing.block_ids)

    def _set_aside(self, sequence: Sequence, hits: list[int]) -> Landing:
        self._hold(hits)
        missing = self._blocks_for(sequence.num_tokens) - len(hits)
        return Landing(hits + [self._pages.take(1)[0] for _ in range(missing)], len(hits))

    def _land_extras(self, landing: Landing, arrived: list[int]) -> None:
        """Its blocks have entered the cache."""

    def _start(self, sequence: Sequence) -> None:
        """It has been given its hit."""

    def _enter(self, sequence: Sequence, block_ids: Items[int], i: int) -> None:
        """The i-th of these holds the sequence's i-th block."""
        parent = self._contents[block_ids[i - 1]] if i else sequence.namespace
        assert parent is not None
        prefix = self._look_up(sequence, i, parent)
        if prefix is None:
            prefix = Prefix(sequence.block_hashes[i], parent, self._tokens(sequence, i), [])
            if self._index.setdefault(prefix.hash, prefix) is prefix:  # else a collision
                self.changes.add(prefix.hash)
            if self._fingerprint:
                before = parent.key if isinstance(parent, Prefix) else self.root_key(sequence)
                prefix.key = block_key(before, prefix.token_ids)
                self._used.append(prefix)
        self._contents[block_ids[i]] = prefix
        prefix.block_ids.append(block_ids[i])
        if not self._pages.holders[older := prefix.block_ids[0]]:  # this copy takes its place
            self._free(older)

    def _note_use(self, own: Prefix | Extra | None) -> None:
        if own and self._fingerprint:
            self._used.append(own)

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
        return [prefix.block_ids[0] for prefix in self.cached_chain(sequence)]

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
        self.changes.remove(prefix.hash)

    def _tokens(self, sequence: Sequence, i: int) -> "array[int]":
        return sequence.token_ids[i * self.block_size : (i + 1) * self.block_size]

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
