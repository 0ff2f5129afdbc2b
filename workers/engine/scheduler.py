"""Chooses each step's work: first come, first served, under one token budget.

A sequence's computed tokens catch up with its length, so a long prompt is cut into chunks that
share steps with other sequences' decoding. When the pool runs out, the youngest running sequence
goes back to the head of the queue, and later recomputes what the cache has not kept. The oldest is
never preempted, so every sequence that fits the pool finishes.

A step counts as done once it is scheduled. The next one may therefore be scheduled before its
sampled tokens are known. The caller must run every step that it is given, in order.
"""

from collections import OrderedDict
from typing import NamedTuple

from volery.workers.engine.blocks import BlockManager
from volery.workers.engine.sequence import Sequence


class Chunk(NamedTuple):
    """One sequence's part of a step: its tokens from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    scored: range  # the positions whose logits are wanted for prompt logprobs
    samples: bool  # it reaches the sequence's end, so the step draws a token


class Scheduler:
    def __init__(self, blocks: BlockManager, max_running: int, max_step_tokens: int) -> None:
        self.blocks = blocks
        self._max_running = min(max_running, max_step_tokens)
        self._max_step_tokens = max_step_tokens
        # Ordered sets, oldest first.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}
        self.num_preemptions = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.blocks.num_blocks * self.blocks.block_size:
            raise ValueError("the sequence can never fit the pool")
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its full blocks stay in the cache."""
        self._waiting.pop(sequence, None)
        self._running.pop(sequence, None)
        self.blocks.release(sequence)

    def record(self, sequence: Sequence, token_id: int) -> None:
        """Fill in the oldest pending token of a sequence."""
        sequence.token_ids.append(token_id)
        sequence.num_pending -= 1

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self._max_step_tokens
        preemptions = self.num_preemptions

        # Only the youngest can still be in its prompt, so decoding never waits for a prefill.
        for sequence in list(self._running):
            if sequence not in self._running:
                break  # it and all after it were preempted
            if sequence.num_tokens < sequence.max_length and self._make_room(sequence):
                chunks.append(self._advance(sequence, budget))
                budget -= chunks[-1].end - chunks[-1].start
        if self.num_preemptions > preemptions:
            return chunks  # the pool is full

        while budget and self._waiting and len(self._running) < self._max_running:
            sequence = next(iter(self._waiting))
            if sequence.num_pending or not self.blocks.admit(sequence):
                break
            del self._waiting[sequence]
            self._running[sequence] = None
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            chunks.append(self._advance(sequence, budget))
            budget -= chunks[-1].end - chunks[-1].start
        return chunks

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until the sequence can grow. False if that took the sequence too."""
        while not self.blocks.grow(sequence):
            youngest, _ = self._running.popitem()
            self.blocks.release(youngest)
            self._waiting[youngest] = None
            self._waiting.move_to_end(youngest, last=False)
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
