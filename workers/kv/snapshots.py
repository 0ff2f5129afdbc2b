"""The blocks of a model with recurrent layers.

A running sequence has its state in a slot outside the pool. A state exists only between two steps,
so a prompt is cut at each of its stops, and the state is copied into pages of the pool: a snapshot.
Nobody knows where an answer will end, so a sequence takes one at each block, in place of its last.
It does without those if the pool is crowded, since they would push out the ones at the stops.

A state cannot forget a wrong guess. So it is copied before a draft, and if any of the draft is
wrong, the sequence goes back to that copy, and its next step computes the right tokens again.
"""

from array import array
from collections.abc import Callable

from volery.protos.wire.block_hash import block_hash
from volery.workers.kv.blocks import Extra, StateCopy
from volery.workers.kv.hybrid import HybridBlocks
from volery.workers.kv.sequence import Sequence

_SNAPSHOTS_EACH = 4  # a turn's: the one that it goes on from, two for its reply, and its answer's


class SnapshotBlocks(HybridBlocks):
    """No more than `num_slots` sequences may be admitted at once."""

    resume_blocks = 1

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        hash_block: "Callable[[int, array[int]], int]" = block_hash,
        *,
        snapshot_pages: int,
        num_slots: int,
    ) -> None:
        super().__init__(num_blocks, block_size, hash_block)
        self.extra_pages = snapshot_pages
        self._free_slots = list(reversed(range(num_slots)))
        self._copies: list[StateCopy] = []
        self._latest: dict[Sequence, Extra] = {}  # of an answer so far
        self._before_draft: dict[Sequence, list[int]] = {}

    def take_copies(self) -> tuple[StateCopy, ...]:
        copies, self._copies = self._copies, []
        return tuple(copies)

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        size = self.block_size
        done, last = sequence.num_computed // size, end // size
        if stops := self._stops_within(sequence, done, last):
            return stops[0] * size
        return last * size if done < last and end < sequence.num_tokens else end

    def grow(self, sequence: Sequence) -> bool:
        if not super().grow(sequence):
            return False
        self._snapshot(sequence)
        self._pass(sequence)
        return True

    def reserve_draft(self, sequence: Sequence, start: int, end: int) -> int:
        """A draft stops at its block's end, where a snapshot is due."""
        end = min(end, (start // self.block_size + 1) * self.block_size)
        if end <= sequence.num_computed or self._crowded:
            return sequence.num_computed
        if self._pages.num_free <= self.extra_pages:
            return sequence.num_computed
        self._before_draft[sequence] = pages = self._pages.take(self.extra_pages)
        self._copies.append(StateCopy(True, sequence.state_slot, pages))
        return super().reserve_draft(sequence, start, end)

    def settle_draft(self, sequence: Sequence, start: int, right_end: int) -> None:
        if pages := self._before_draft.pop(sequence, None):
            if right_end < sequence.num_computed:
                self._copies.append(StateCopy(False, sequence.state_slot, pages))
                sequence.num_computed = start
            self._let_go_of_run(pages)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._stops:
            self._snapshot(sequence)
            self._note_use(self._latest.pop(sequence, None))
            self._free_slots.append(sequence.state_slot)
        super().release(sequence)

    @property
    def _crowded(self) -> bool:
        return len(self._stops) * _SNAPSHOTS_EACH * self.extra_pages > self.num_blocks

    def _start(self, sequence: Sequence) -> None:
        super()._start(sequence)
        sequence.state_slot = self._free_slots.pop()
        for extra in self._hold_extras(sequence.block_ids):
            # It may be evicted at once, since its pages are not written before they are copied.
            self._copies.append(StateCopy(False, sequence.state_slot, extra.pages))
            self._let_go_of_run(extra.pages)

    def _snapshot(self, sequence: Sequence) -> None:
        """If it stands at the end of a block. A snapshot takes no page from a running sequence."""
        depth, within = divmod(sequence.num_computed, self.block_size)
        self.publish(sequence)
        if within or not 0 < depth <= sequence.num_published:
            return
        answering = sequence.num_computed >= sequence.num_prompt_tokens
        is_stop = depth in self._stops[sequence]
        if not (prefix := self._bare_prefix(sequence.block_ids[depth - 1])):
            if is_stop:
                self._want(sequence, depth - 1)
            return
        latest = self._latest.pop(sequence, None)
        if latest and not latest.wanted and self._extras.get(latest.prefix) is latest:
            self._evict_extra(latest.pages[0])
        if self._pages.num_free < self.extra_pages or (self._crowded and not is_stop):
            return
        extra = self._attach(prefix, self._pages.take(self.extra_pages))
        self._copies.append(StateCopy(True, sequence.state_slot, extra.pages))
        extra.wanted = is_stop
        if answering and not is_stop:
            # It is kept as if wanted, but goes to the tiers only if it is the last.
            self._latest[sequence] = extra
            self._pages.let_go(extra.pages[0])
            self._pages.cache(extra.pages[0], self.extra_pages, self._evict_extra)
        else:
            self._let_go_of_run(extra.pages)
