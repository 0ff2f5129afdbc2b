"""One step's work, as the scheduler hands it to the model runner."""

from typing import NamedTuple

from volery.workers.kv.blocks import StateCopy
from volery.workers.kv.sequence import Sequence


class Chunk(NamedTuple):
    """One sequence's part of a step: its tokens from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    samples: bool = False  # it reaches the sequence's end, so the step draws a token
    admission: int = 0  # new each time that a sequence starts, when it may get other blocks
    scored: range = range(0)  # the positions whose logits are wanted for prompt logprobs
    draft: tuple[int, ...] = ()  # its last tokens, if they are guesses and not the sequence's own


class SchedulerOutput(NamedTuple):
    chunks: tuple[Chunk, ...]
    num_tokens: int
    copies: tuple[StateCopy, ...] = ()  # which come first
