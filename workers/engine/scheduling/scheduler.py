"""Chooses each step's work under one token budget. Its queue says who starts next.

A sequence's computed tokens catch up with its length, so a long prompt is cut into chunks that
share steps with other sequences' decoding. When the pool runs out, the youngest running sequence
goes back to the head of the queue, and later recomputes what the cache has not kept. The oldest is
never preempted, so every sequence that fits the pool finishes.

While the batch is full, shares.py may overrule both the queue and the choice of whom to preempt.

A step counts as done once it is scheduled. The next one may therefore be scheduled before its
sampled tokens are known. The caller must run every step that it is given, in order. Only a step
with drafts must be updated before the next is scheduled.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from volery.protos.wire.frames import Load
from volery.workers.engine.scheduling.adapters import AdapterSlots
from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.engine.scheduling.queue import Queue
from volery.workers.engine.scheduling.shares import FairShares
from volery.workers.engine.scheduling.speed import Speedometer
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence

MOST_DRAFTED_IN_A_STEP = 128  # each has a row of logits


@dataclass(slots=True)
class _Running:
    admission: int
    # While fewer tokens than this are computed, a step is one more token in a block that the
    # sequence has, and needs no bookkeeping.
    plain_until: int = 0


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        queue: Queue,
        max_running: int,
        max_step_tokens: int,
        shares: FairShares | None = None,
        adapter_slots: int = 0,
    ) -> None:
        self.blocks = blocks
        self.queue = queue
        self.adapters = AdapterSlots(adapter_slots)
        self._max_running = min(max_running, max_step_tokens)
        self.max_step_tokens = max_step_tokens
        self._speed = Speedometer(max_step_tokens)
        self._running: dict[Sequence, _Running] = {}  # oldest first
        self._admissions = itertools.count()
        self._no_room_for: Sequence | None = None  # not worth trying until the batch changes,
        self._in_use_then = 0  # or windows have given up blocks
        self._pins: dict[Sequence, Callable[[], None]] = {}  # each lets go of what is held for one
        self._shares = shares or FairShares()
        self._full = False  # the last step had no place or no blocks for one more sequence
        self._claimant: Sequence | None = None  # it starts before anyone in the queue
        self.num_preemptions = self._num_drafted = self._num_accepted = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self.queue) + self.adapters.num_waiting

    def usage(self) -> Load:
        youngest = next(reversed(self._running), None)
        return Load(
            running=self.num_running,
            waiting=self.num_waiting,
            kv_blocks_in_use=self.blocks.num_in_use,
            kv_blocks_cached=self.blocks.num_cached,
            preemptions=self.num_preemptions,
            tip_tokens=self.queue.tip_tokens,
            stop_share=self.queue.stop_share,
            tokens_per_s=self._speed.tokens_per_s,
            prefilled_tokens=_prefilled(youngest) if youngest else 0,
            contested_share=self._shares.contested_share() if self._full else 0,
            adapters=self.adapters.digests,
            draft_tokens=self._num_drafted,
            accepted_draft_tokens=self._num_accepted,
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.blocks.max_length:
            raise ValueError("the sequence can never fit the pool")
        if self.adapters.acquire(sequence):
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        self.queue.add(sequence)
        self._shares.wait(sequence)
        self.blocks.expect(sequence)
        if sequence.pinned_blocks:
            self._pins[sequence] = self.blocks.pin(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its full blocks stay in the cache."""
        has_no_slot = sequence.adapter and sequence.adapter_slot < 0
        for other in self.adapters.release(sequence):
            self._enqueue(other)
        if has_no_slot:
            return
        self.queue.remove(sequence)
        self._shares.remove(sequence)
        if sequence is self._claimant:
            self._claimant = None
        self._no_room_for = None
        self._running.pop(sequence, None)
        self.blocks.release(sequence)
        self._unpin(sequence)

    def update(
        self, step: SchedulerOutput, accepted: Mapping[Sequence, list[int]], seconds: float
    ) -> None:
        """The oldest scheduled step has run, and gave these tokens. Remove ended sequences after.

        A sequence gets one token, and one more for each of its draft's that was right.
        """
        self._speed.observe(step.num_tokens, seconds)
        # If the next step is scheduled and has more sequences, this one says nothing of that batch.
        decoding = step.num_tokens == len(step.chunks) >= len(self._running)
        self.queue.observe(seconds, decoding)
        for sequence, token_ids in accepted.items():
            sequence.token_ids.extend(token_ids)
            sequence.num_pending -= 1
        for chunk in step.chunks if step.num_tokens > len(step.chunks) else ():
            if chunk.draft:
                drawn = len(accepted.get(chunk.sequence, ()))
                self.blocks.settle_draft(chunk.sequence, chunk.start, chunk.start + drawn)
                self._num_drafted += len(chunk.draft)
                self._num_accepted += max(drawn - 1, 0)

    def schedule(self) -> SchedulerOutput:
        preemptions = self.num_preemptions
        self._grow_running()
        pool_ran_out = self.num_preemptions > preemptions
        if self._no_room_for and self.blocks.num_in_use < self._in_use_then:
            self._no_room_for = None
        if self._full:
            self._make_way()
        chunks: list[Chunk] = []
        # Each running sequence is owed one token, so decoding never waits for a prefill.
        budget = self.max_step_tokens - len(self._running)
        for sequence, state in self._running.items():
            if (start := sequence.num_computed) < state.plain_until:
                sequence.num_computed = start + 1
                sequence.num_pending += 1
                chunks.append(Chunk(sequence, start, start + 1, True, state.admission))
            elif sequence.num_tokens < sequence.max_length:
                chunks.append(chunk := self._advance(sequence, budget + 1))
                budget -= chunk.end - chunk.start - 1
            else:
                budget += 1

        while budget and len(self._running) < self._max_running and self.queue:
            candidate = self._claimant or (None if pool_ran_out else self.queue.next())
            if not candidate or not self._admit(candidate):
                break
            self._start(candidate)
            chunks.append(chunk := self._advance(candidate, budget))
            budget -= chunk.end - chunk.start
        no_blocks = pool_ran_out or self._no_room_for is not None
        self._full = no_blocks or len(self._running) == self._max_running
        copies = self.blocks.take_copies() if chunks else ()
        return SchedulerOutput(tuple(chunks), self.max_step_tokens - budget, copies)

    def add_drafts(
        self, step: SchedulerOutput, drafts: Mapping[Sequence, list[int]]
    ) -> SchedulerOutput:
        """To the step just scheduled, in which each of these computes only its last token, which
        is known. A draft takes what is left of the budget and the pool, and preempts nobody."""
        chunks, tokens = list(step.chunks), step.num_tokens
        most = min(self.max_step_tokens, len(chunks) + MOST_DRAFTED_IN_A_STEP)
        for i, chunk in enumerate(chunks):
            if draft := drafts.get(sequence := chunk.sequence):
                end = min(chunk.end + min(len(draft), most - tokens), sequence.max_length - 1)
                if (end := self.blocks.reserve_draft(sequence, chunk.start, end)) > chunk.end:
                    chunks[i] = chunk._replace(end=end, draft=tuple(draft[: end - chunk.end]))
                    sequence.num_computed, tokens = end, tokens + end - chunk.end
                    self._running[sequence].plain_until = 0
        return SchedulerOutput(tuple(chunks), tokens, step.copies + self.blocks.take_copies())

    def _grow_running(self) -> None:
        """Give each sequence the block that its next token needs, preempting if there is none."""
        growing = [x for x, state in self._running.items() if x.num_computed >= state.plain_until]
        for sequence in growing:
            while (
                sequence in self._running
                and sequence.num_tokens < sequence.max_length
                and not self.blocks.grow(sequence)
            ):
                if not self._drop_pins():
                    youngest = next(reversed(self._running))
                    self._preempt(self._shares.gives_way_to(youngest) or youngest)

    def _make_way(self) -> None:
        """Preempt for a sequence that is owed a place. If nobody can give way yet, it stays first
        in line."""
        self._claimant = claimant = self._claimant or self._shares.claimant()
        while claimant and not self._has_room_for(claimant):
            victim = self._shares.gives_way_to(claimant)
            if not victim or not self._shares.has_had_its_turn(victim):
                break
            self._preempt(victim)

    def _has_room_for(self, sequence: Sequence) -> bool:
        if len(self._running) == self._max_running or sequence is self._no_room_for:
            return False
        return self.blocks.can_admit(sequence)

    def _start(self, sequence: Sequence) -> None:
        self._claimant = None
        self.queue.start(sequence)
        self._shares.start(sequence)
        self._unpin(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
        self._running[sequence] = _Running(next(self._admissions))

    def _preempt(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self.blocks.release(sequence)
        self.queue.put_back(sequence)
        self._shares.wait(sequence)
        self.blocks.expect(sequence)
        self._no_room_for = None
        self.num_preemptions += 1

    def _admit(self, sequence: Sequence) -> bool:
        if (
            sequence.num_pending
            or sequence is self._no_room_for
            or self.blocks.should_wait(sequence)
        ):
            return False
        admitted = self.blocks.admit(sequence)
        if not admitted and not self._running and self._drop_pins():
            admitted = self.blocks.admit(sequence)
        self._no_room_for = None if admitted else sequence
        self._in_use_then = self.blocks.num_in_use
        return admitted

    def _unpin(self, sequence: Sequence) -> None:
        if let_go := self._pins.pop(sequence, None):
            let_go()

    def _drop_pins(self) -> bool:
        """Pins give way before a sequence is preempted, or the worker would stand idle."""
        pins, self._pins, self._no_room_for = self._pins, {}, None
        for let_go in reversed(pins.values()):
            let_go()
        return bool(pins)

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        state, size = self._running[sequence], self.blocks.block_size
        start, length = sequence.num_computed, sequence.num_tokens
        end = sequence.num_computed = self.blocks.chunk_end(sequence, min(length, start + budget))
        scored = range(sequence.num_scored, min(end, sequence.num_prompt_tokens - 1))
        sequence.num_scored += len(scored)
        if samples := end == length:
            sequence.num_pending += 1
        if samples and end == start + 1:  # after a longer chunk, a window has pages to give up
            end_of_block = math.ceil(end / size) * size
            state.plain_until = min(end_of_block, sequence.max_length - 1)
        self.blocks.publish(sequence)
        return Chunk(sequence, start, end, samples, state.admission, scored)


def _prefilled(sequence: Sequence) -> int:
    """Of a prompt that is part done. One that is recomputing after a preemption has 0, as the
    router no longer counts its prompt."""
    if sequence.num_tokens > sequence.num_prompt_tokens:
        return 0
    return max(sequence.num_computed - (sequence.num_cached_tokens or 0), 0)
