"""Chooses each step's work under one token budget. Its queue says who starts next.

A sequence's computed tokens catch up with its length, so a long prompt is cut into chunks that
share steps with other sequences' decoding. When the pool runs out, the youngest running sequence
goes back to the head of the queue, and later recomputes what the cache has not kept. The oldest is
never preempted, so every sequence that fits the pool finishes.

A step counts as done once it is scheduled. The next one may therefore be scheduled before its
sampled tokens are known. The caller must run every step that it is given, in order.
"""

from typing import NamedTuple

from volery.workers.engine.blocks import BlockManager
from volery.workers.engine.queue import Queue
from volery.workers.engine.sequence import Sequence

_NOTHING = range(0)


class Chunk(NamedTuple):
    """One sequence's part of a step: its tokens from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # the positions whose logits are wanted for prompt logprobs
    samples: bool  # it reaches the sequence's end, so the step draws a token


class Scheduler:
    def __init__(
        self, blocks: BlockManager, queue: Queue, max_running: int, max_step_tokens: int
    ) -> None:
        self.blocks = blocks
        self.queue = queue
        self._max_running = min(max_running, max_step_tokens)
        self._max_step_tokens = max_step_tokens
        self._running: dict[Sequence, None] = {}  # oldest first
        self._no_room_for: Sequence | None = None  # not worth trying until the batch changes
        self.num_preemptions = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self.queue)

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.blocks.num_blocks * self.blocks.block_size:
            raise ValueError("the sequence can never fit the pool")
        self.queue.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its full blocks stay in the cache."""
        self.queue.remove(sequence)
        self._no_room_for = None
        self._running.pop(sequence, None)
        self.blocks.release(sequence)

    def record(self, sequence: Sequence, token_id: int) -> None:
        """Fill in the oldest pending token of a sequence."""
        sequence.token_ids.append(token_id)
        sequence.num_pending -= 1

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self._max_step_tokens
        preemptions, size = self.num_preemptions, self.blocks.block_size

        # Only the youngest can still be in its prompt, so decoding never waits for a prefill.
        for sequence in list(self._running):
            if sequence not in self._running:
                break  # it and all after it were preempted
            start, length = sequence.num_computed, len(sequence.token_ids) + sequence.num_pending
            if length >= sequence.max_length:
                continue
            if start + 1 == length > sequence.num_prompt_tokens and 0 < start % size < size - 1:
                # Most of the time: one more token, which neither opens a block nor fills one.
                sequence.num_computed = length
                sequence.num_pending += 1
                chunks.append(Chunk(sequence, start, length, _NOTHING, True))
                budget -= 1
            elif self._make_room(sequence):
                chunks.append(self._advance(sequence, budget))
                budget -= chunks[-1].end - chunks[-1].start
        if self.num_preemptions > preemptions:
            return chunks  # the pool is full

        while budget and self.queue and len(self._running) < self._max_running:
            if not (candidate := self.queue.next()) or not self._admit(sequence := candidate):
                break
            self.queue.start(sequence)
            self._running[sequence] = None
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            chunks.append(self._advance(sequence, budget))
            budget -= chunks[-1].end - chunks[-1].start
        return chunks

    def _admit(self, sequence: Sequence) -> bool:
        if sequence.num_pending or sequence is self._no_room_for:
            return False
        self._no_room_for = None if self.blocks.admit(sequence) else sequence
        return self._no_room_for is None

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until the sequence can grow. False if that took the sequence too."""
        while not self.blocks.grow(sequence):
            youngest, _ = self._running.popitem()
            self.blocks.release(youngest)
            self.queue.put_back(youngest)
            self._no_room_for = None
            self.num_preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_computed
        end = sequence.num_computed = min(sequence.num_tokens, start + budget)
        samples = end == sequence.num_tokens
        sequence.num_pending += samples
        scored = range(sequence.num_scored, min(end, sequence.num_prompt_tokens - 1))
        sequence.num_scored += len(scored)
        self.blocks.publish(sequence)
        return Chunk(sequence, start, end, scored, samples)
