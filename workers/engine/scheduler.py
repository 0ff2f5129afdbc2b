"""Chooses each step's work under one token budget. Its queue says who starts next.

A sequence's computed tokens catch up with its length, so a long prompt is cut into chunks that
share steps with other sequences' decoding. When the pool runs out, the youngest running sequence
goes back to the head of the queue, and later recomputes what the cache has not kept. The oldest is
never preempted, so every sequence that fits the pool finishes.

A step counts as done once it is scheduled. The next one may therefore be scheduled before its
sampled tokens are known. The caller must run every step that it is given, in order.
"""

from dataclasses import dataclass

from volery.protos.frames import Load
from volery.workers.engine.blocks import BlockManager
from volery.workers.engine.queue import Queue
from volery.workers.engine.sequence import Sequence
from volery.workers.engine.speed import Speedometer


@dataclass(eq=False, slots=True)
class Chunk:
    """One sequence's part of a step: its tokens from `start` up to `end`.

    A sequence keeps one chunk from when it starts until it ends or is preempted. The next call of
    `schedule` moves it on, so read it before then.
    """

    sequence: Sequence
    start: int = 0
    end: int = 0
    scored: range = range(0)  # the positions whose logits are wanted for prompt logprobs
    samples: bool = False  # it reaches the sequence's end, so the step draws a token
    coasts_to: int = 0  # until `end` gets here, a step is one token in the block it has


class Scheduler:
    def __init__(
        self, blocks: BlockManager, queue: Queue, max_running: int, max_step_tokens: int
    ) -> None:
        self.blocks = blocks
        self.queue = queue
        self._max_running = min(max_running, max_step_tokens)
        self.max_step_tokens = max_step_tokens
        self._speed = Speedometer(max_step_tokens)
        self._running: dict[Sequence, Chunk] = {}  # oldest first
        self._no_room_for: Sequence | None = None  # not worth trying until the batch changes
        self._pins: dict[Sequence, list[int]] = {}  # blocks held for waiting sequences
        self.num_preemptions = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self.queue)

    def usage(self) -> Load:
        youngest = next(reversed(self._running.values()), None)
        part_done = youngest and not youngest.samples and youngest.sequence
        return Load(
            self.num_running,
            self.num_waiting,
            self.blocks.num_in_use,
            self.blocks.num_cached,
            self.num_preemptions,
            tip_tokens=self.queue.tip_tokens,
            stop_share=self.queue.stop_share,
            tokens_per_s=self._speed.tokens_per_s,
            prefilled_tokens=_prefilled(part_done) if part_done else 0,
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.blocks.num_blocks * self.blocks.block_size:
            raise ValueError("the sequence can never fit the pool")
        self.queue.add(sequence)
        if sequence.pinned_blocks:
            self._pins[sequence] = self.blocks.pin(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its full blocks stay in the cache."""
        self.queue.remove(sequence)
        self._no_room_for = None
        self._running.pop(sequence, None)
        self.blocks.release(sequence)
        self.blocks.let_go(self._pins.pop(sequence, ()))

    def record(self, sequence: Sequence, token_id: int) -> None:
        """Fill in the oldest pending token of a sequence."""
        sequence.token_ids.append(token_id)
        sequence.num_pending -= 1

    def observe(self, num_chunks: int, num_tokens: int, seconds: float) -> None:
        """A step has run, and its sequences have not yet been removed.

        If the next step is scheduled and has more of them, this one says nothing of that batch.
        """
        self._speed.observe(num_tokens, seconds)
        self.queue.observe(seconds, decoding=num_tokens == num_chunks >= len(self._running))

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        spare = self.max_step_tokens  # not counting one token for each of `chunks`
        preemptions = self.num_preemptions

        # Only the youngest can still be in its prompt, so decoding never waits for a prefill.
        for chunk in list(self._running.values()):
            sequence = chunk.sequence
            if chunk.end < chunk.coasts_to:
                chunk.start = chunk.end
                chunk.end = sequence.num_computed = chunk.end + 1
                sequence.num_pending += 1
            elif sequence not in self._running:
                break  # it and all after it were preempted
            elif sequence.num_tokens < sequence.max_length and self._make_room(sequence):
                spare -= self._advance(chunk, spare - len(chunks)) - 1
            else:
                continue
            chunks.append(chunk)
        if self.num_preemptions > preemptions:
            return chunks  # the pool is full

        budget = spare - len(chunks)
        while budget and len(self._running) < self._max_running and self.queue:
            if not (candidate := self.queue.next()) or not self._admit(sequence := candidate):
                break
            self.queue.start(sequence)
            self.blocks.let_go(self._pins.pop(sequence, ()))
            self._running[sequence] = chunk = Chunk(sequence)
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            budget -= self._advance(chunk, budget)
            chunks.append(chunk)
        return chunks

    def _admit(self, sequence: Sequence) -> bool:
        if sequence.num_pending or sequence is self._no_room_for:
            return False
        admitted = self.blocks.admit(sequence)
        if not admitted and not self._running and self._drop_pins():
            admitted = self.blocks.admit(sequence)
        self._no_room_for = None if admitted else sequence
        return admitted

    def _drop_pins(self) -> bool:
        """Pins give way before a sequence is preempted, or the worker would stand idle."""
        pins, self._pins, self._no_room_for = self._pins, {}, None
        for blocks in reversed(pins.values()):
            self.blocks.let_go(blocks)
        return bool(pins)

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until the sequence can grow. False if that took the sequence too."""
        while not self.blocks.grow(sequence):
            if self._drop_pins():
                continue
            youngest, chunk = self._running.popitem()
            chunk.coasts_to = 0
            self.blocks.release(youngest)
            self.queue.put_back(youngest)
            self.num_preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _advance(self, chunk: Chunk, budget: int) -> int:
        """Returns the number of tokens in the chunk."""
        sequence, size = chunk.sequence, self.blocks.block_size
        start, length = sequence.num_computed, sequence.num_tokens
        end = sequence.num_computed = min(length, start + budget)
        chunk.start, chunk.end, chunk.samples = start, end, end == length
        sequence.num_pending += chunk.samples
        if chunk.scored or sequence.num_scored < sequence.num_prompt_tokens - 1:
            chunk.scored = range(sequence.num_scored, min(end, sequence.num_prompt_tokens - 1))
            sequence.num_scored += len(chunk.scored)
        if chunk.samples and not chunk.scored:
            chunk.coasts_to = min(end + -end % size, sequence.max_length - 1)
        self.blocks.publish(sequence)
        return end - start


def _prefilled(sequence: Sequence) -> int:
    """0 for one that is recomputing after a preemption: the router no longer counts its prompt."""
    if len(sequence.token_ids) > sequence.num_prompt_tokens:
        return 0
    return max(sequence.num_computed - (sequence.num_cached_tokens or 0), 0)
