"""Chooses each step's work under one token budget. Its queue says who starts next.

A sequence's computed tokens catch up with its length, so a long prompt is cut into chunks that
share steps with other sequences' decoding. When the pool runs out, the youngest running sequence
goes back to the head of the queue, and later recomputes what the cache has not kept. The oldest is
never preempted, so every sequence that fits the pool finishes.

While the batch is full, shares.py may overrule both the queue and the choice of whom to preempt.

A step counts as done once it is scheduled. The next one may therefore be scheduled before its
sampled tokens are known. The caller must run every step that it is given, in order.
"""

from dataclasses import dataclass

from volery.protos.wire.frames import Load
from volery.workers.engine.scheduling.queue import Queue
from volery.workers.engine.scheduling.shares import FairShares
from volery.workers.engine.scheduling.speed import Speedometer
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence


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
        self,
        blocks: BlockManager,
        queue: Queue,
        max_running: int,
        max_step_tokens: int,
        shares: FairShares | None = None,
    ) -> None:
        self.blocks = blocks
        self.queue = queue
        self._max_running = min(max_running, max_step_tokens)
        self.max_step_tokens = max_step_tokens
        self._speed = Speedometer(max_step_tokens)
        self._running: dict[Sequence, Chunk] = {}  # oldest first
        self._no_room_for: Sequence | None = None  # not worth trying until the batch changes
        self._pins: dict[Sequence, list[int]] = {}  # blocks held for waiting sequences
        self._shares = shares or FairShares()
        self._full = False  # the last step had no place or no blocks for one more sequence
        self._claimant: Sequence | None = None  # it starts before anyone in the queue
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
            contested_share=self._shares.contested_share() if self._full else 0,
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.blocks.num_blocks * self.blocks.block_size:
            raise ValueError("the sequence can never fit the pool")
        self.queue.add(sequence)
        self._shares.wait(sequence)
        if sequence.pinned_blocks:
            self._pins[sequence] = self.blocks.pin(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its full blocks stay in the cache."""
        self.queue.remove(sequence)
        self._shares.remove(sequence)
        if sequence is self._claimant:
            self._claimant = None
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
        preemptions = self.num_preemptions
        self._grow_running()
        pool_ran_out = self.num_preemptions > preemptions
        if self._full:
            self._make_way()

        chunks: list[Chunk] = []
        spare = self.max_step_tokens  # not counting one token for each of `chunks`
        # Only the youngest can still be in its prompt, so decoding never waits for a prefill.
        for sequence, chunk in self._running.items():
            if chunk.end < chunk.coasts_to:
                chunk.start = chunk.end
                chunk.end = sequence.num_computed = chunk.end + 1
                sequence.num_pending += 1
            elif sequence.num_tokens < sequence.max_length:
                spare -= self._advance(chunk, spare - len(chunks)) - 1
            else:
                continue
            chunks.append(chunk)

        budget = spare - len(chunks)
        while budget and len(self._running) < self._max_running and self.queue:
            candidate = self._claimant or (None if pool_ran_out else self.queue.next())
            if not candidate or not self._admit(candidate):
                break
            chunks.append(chunk := self._start(candidate))
            budget -= self._advance(chunk, budget)
        no_blocks = pool_ran_out or self._no_room_for is not None
        self._full = no_blocks or len(self._running) == self._max_running
        return chunks

    def _grow_running(self) -> None:
        """Give each sequence the block that its next token needs, preempting if there is none."""
        for sequence in [x for x, chunk in self._running.items() if chunk.end >= chunk.coasts_to]:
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

    def _start(self, sequence: Sequence) -> Chunk:
        self._claimant = None
        self.queue.start(sequence)
        self._shares.start(sequence)
        self.blocks.let_go(self._pins.pop(sequence, ()))
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
        self._running[sequence] = chunk = Chunk(sequence)
        return chunk

    def _preempt(self, sequence: Sequence) -> None:
        del self._running[sequence]
        self.blocks.release(sequence)
        self.queue.put_back(sequence)
        self._shares.wait(sequence)
        self._no_room_for = None
        self.num_preemptions += 1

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
