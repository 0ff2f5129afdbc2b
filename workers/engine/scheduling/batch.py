"""The running sequences, and how a step's tokens are dealt out to them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence

MOST_DRAFTED_IN_A_STEP = 128  # each has a row of logits


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk]
    budget: int  # the tokens that are left


@dataclass(slots=True)
class _Running:
    admission: int
    # While fewer tokens than this are computed, a step is one more token in a block that the
    # sequence has, and needs no bookkeeping.
    plain_until: int = 0


class Batch:
    def __init__(self, blocks: BlockManager, max_step_tokens: int) -> None:
        self.part_done: list[Sequence] = []  # those that this step does not bring to their ends
        self.num_drafted = self.num_accepted = 0
        self._blocks, self._max_step_tokens = blocks, max_step_tokens
        self._running: dict[Sequence, _Running] = {}  # oldest first
        self._admissions = itertools.count()

    def __len__(self) -> int:
        return len(self._running)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._running

    def __reversed__(self) -> Iterator[Sequence]:
        return reversed(self._running)

    @property
    def prefilled_tokens(self) -> int:
        """Of the prompts that are part done. One that is recomputing after a preemption has none,
        as the router no longer counts its prompt."""
        prompts = (x for x in self.part_done if x.num_tokens == x.num_prompt_tokens)
        return sum(max(x.num_computed - (x.num_cached_tokens or 0), 0) for x in prompts)

    def add(self, sequence: Sequence) -> None:
        self._running[sequence] = _Running(next(self._admissions))

    def remove(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)

    def growing(self) -> list[Sequence]:
        """Those whose next token may need a block."""
        return [x for x, state in self._running.items() if x.num_computed >= state.plain_until]

    def begin_step(self) -> tuple[StepPlan, list[Sequence]]:
        """A step with the plain tokens in it, and the sequences that have yet to `advance`.

        Each is owed one token, which the budget leaves out, so decoding never waits for a prefill.
        """
        step, behind = StepPlan([], self._max_step_tokens - len(self)), []
        self.part_done = []
        for sequence, state in self._running.items():
            if (start := sequence.num_computed) < state.plain_until:
                sequence.num_computed = start + 1
                sequence.num_pending += 1
                step.chunks.append(Chunk(sequence, start, start + 1, True, state.admission))
            elif sequence.num_tokens < sequence.max_length:
                behind.append(sequence)
            else:
                step.budget += 1
        return step, behind

    def advance(self, step: StepPlan, sequence: Sequence, owed: int = 0) -> None:
        state, size, budget = self._running[sequence], self._blocks.block_size, step.budget + owed
        start, length = sequence.num_computed, sequence.num_tokens
        end = sequence.num_computed = self._blocks.chunk_end(sequence, min(length, start + budget))
        scored = range(sequence.num_scored, min(end, sequence.num_prompt_tokens - 1))
        sequence.num_scored += len(scored)
        if samples := end == length:
            sequence.num_pending += 1
        else:
            self.part_done.append(sequence)
        if samples and end == start + 1:  # after a longer chunk, a window has pages to give up
            end_of_block = math.ceil(end / size) * size
            state.plain_until = min(end_of_block, sequence.max_length - 1)
        self._blocks.publish(sequence)
        step.chunks.append(Chunk(sequence, start, end, samples, state.admission, scored))
        step.budget = budget - (end - start)

    def add_drafts(
        self, step: SchedulerOutput, drafts: Mapping[Sequence, list[int]]
    ) -> SchedulerOutput:
        """To the step just scheduled, in which each of these computes only its last token, which
        is known. A draft takes what is left of the budget and the pool, and preempts nobody."""
        chunks, tokens = list(step.chunks), step.num_tokens
        most = min(self._max_step_tokens, len(chunks) + MOST_DRAFTED_IN_A_STEP)
        for i, chunk in enumerate(chunks):
            if draft := drafts.get(sequence := chunk.sequence):
                end = min(chunk.end + min(len(draft), most - tokens), sequence.max_length - 1)
                if (end := self._blocks.reserve_draft(sequence, chunk.start, end)) > chunk.end:
                    chunks[i] = chunk._replace(end=end, draft=tuple(draft[: end - chunk.end]))
                    sequence.num_computed, tokens = end, tokens + end - chunk.end
                    self._running[sequence].plain_until = 0
        return SchedulerOutput(tuple(chunks), tokens, step.copies + self._blocks.take_copies())

    def accept(self, step: SchedulerOutput, accepted: Mapping[Sequence, list[int]]) -> None:
        for sequence, token_ids in accepted.items():
            sequence.token_ids.extend(token_ids)
            sequence.num_pending -= 1
        for chunk in step.chunks if step.num_tokens > len(step.chunks) else ():
            if chunk.draft:
                drawn = len(accepted.get(chunk.sequence, ()))
                self._blocks.settle_draft(chunk.sequence, chunk.start, chunk.start + drawn)
                self.num_drafted += len(chunk.draft)
                self.num_accepted += max(drawn - 1, 0)
