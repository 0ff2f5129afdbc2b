"""The blocks of a model in which some layers see only a window.

A sequence holds those layers' pages for its window and its next chunk, and lets go of them as the
window moves on. A hit needs them for the whole window before its end.
"""

from array import array
from collections.abc import Callable

from volery.protos.wire.block_hash import block_hash
from volery.workers.kv.hybrid import HybridBlocks
from volery.workers.kv.pages import Pages
from volery.workers.kv.sequence import Sequence

_NAMES_FOR_A_BLOCK = 16  # if all layers have a window, a block has no page and only names a prefix


class WindowBlocks(HybridBlocks):
    """`num_blocks`, `num_in_use` and `num_cached` count in blocks of every layer's KV."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        hash_block: "Callable[[int, array[int]], int]" = block_hash,
        *,
        window: int,
        num_tables: int,
        has_full_layers: bool,
        step_tokens: int,
    ) -> None:
        self.block_pages, self.extra_pages = int(has_full_layers), num_tables
        self._all_pages = num_tables + has_full_layers  # of a block
        pages = num_blocks * self._all_pages
        super().__init__(
            pages if has_full_layers else _NAMES_FOR_A_BLOCK * num_blocks, block_size, hash_block
        )
        if not has_full_layers:
            self._extra_pages = Pages(pages)
        self.num_blocks = num_blocks
        self.resume_blocks = max(self._blocks_for(window - 1), 1)
        self._chunk_blocks = max(min(self._blocks_for(step_tokens), num_blocks // 8), 1)
        self.most_window_blocks = self.resume_blocks + self._chunk_blocks + 1  # of one sequence

    @property
    def num_cached(self) -> int:
        return self._extra_pages.num_cached // self._all_pages

    @property
    def num_in_use(self) -> int:
        return -(-self._extra_pages.num_in_use // self._all_pages)

    @property
    def max_length(self) -> int:
        if self.most_window_blocks > self.num_blocks:
            return self.num_blocks * self.block_size
        windows = self.most_window_blocks * self.extra_pages * (self._pages is self._extra_pages)
        return (self._pages.count - windows) * self.block_size

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return min(end, self._window_end(sequence) * self.block_size)

    def grow(self, sequence: Sequence) -> bool:
        self.publish(sequence)
        self._move_window(sequence, sequence.num_computed // self.block_size - self.resume_blocks)
        missing = self._wanted_end(sequence, sequence.num_computed) - self._window_end(sequence)
        blocks = self._blocks_for(sequence.num_tokens) - len(sequence.block_ids)
        if not self._has_room(blocks, missing):
            return False
        for _ in range(missing):
            sequence.window_pages.extend(self._extra_pages.take(self.extra_pages))
        return super().grow(sequence)

    def reserve_draft(self, sequence: Sequence, start: int, end: int) -> int:
        end = super().reserve_draft(sequence, start, end)
        last = min(self._blocks_for(end), sequence.first_window_block + self.most_window_blocks)
        while self._window_end(sequence) < last and self._has_room(0, 1):
            sequence.window_pages.extend(self._extra_pages.take(self.extra_pages))
        return self.chunk_end(sequence, end)

    def publish(self, sequence: Sequence) -> None:
        before = sequence.num_published
        super().publish(sequence)
        for i in range(max(before, sequence.first_window_block), sequence.num_published):
            self._offer(sequence, i)
        if sequence in self._prefilling:
            self._pass(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._stops:
            self.publish(sequence)
            self._stops[sequence].add(sequence.num_published)
            self._move_window(sequence, self._window_end(sequence))
            sequence.first_window_block = 0
        super().release(sequence)

    def _start(self, sequence: Sequence) -> None:
        super()._start(sequence)
        extras = self._hold_extras(sequence.block_ids)
        sequence.first_window_block = len(sequence.block_ids) - len(extras)
        sequence.window_pages.extend(page for extra in extras for page in extra.pages)

    def _fits(self, sequence: Sequence, hits: list[int]) -> bool:
        revived = sum(not self._extra_pages.holders[x.pages[0]] for x in self._extras_of(hits))
        missing = self._wanted_end(sequence, len(hits) * self.block_size) - len(hits)
        return self._has_room(self._blocks_needed(sequence, hits), revived + missing)

    def _window_end(self, sequence: Sequence) -> int:
        return sequence.first_window_block + len(sequence.window_pages) // self.extra_pages

    def _wanted_end(self, sequence: Sequence, computed: int) -> int:
        most = computed + self._chunk_blocks * self.block_size
        return self._blocks_for(min(sequence.num_tokens, most))

    def _run(self, sequence: Sequence, i: int) -> "array[int]":
        at = (i - sequence.first_window_block) * self.extra_pages
        return sequence.window_pages[at : at + self.extra_pages]

    def _offer(self, sequence: Sequence, i: int) -> None:
        if prefix := self._bare_prefix(sequence.block_ids[i]):
            self._attach(prefix, self._run(sequence, i))

    def _move_window(self, sequence: Sequence, first: int) -> None:
        """Let go of the pages of the blocks before `first`."""
        passed, reach = range(sequence.first_window_block, first), self.resume_blocks
        if not passed:
            return
        stops = self._stops_within(sequence, passed.start, first - 1 + reach)
        for i in passed:
            self._offer(sequence, i)  # again, as the copy that was there may have been evicted
            if any(i < stop <= i + reach for stop in stops):
                self._want(sequence, i)
            self._let_go_of_run(self._run(sequence, i))
        del sequence.window_pages[: len(passed) * self.extra_pages]
        sequence.first_window_block = first
