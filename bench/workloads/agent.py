"""Made-up conversations of coding agents: long prompts that grow, with pauses between them."""

import itertools
import math
import random
from collections.abc import Iterator

from volery.bench.workloads.traces import Row, Trace

_CONVERSATIONS = 152
# Half of them start in a rush at the end. Their prompts then grow long together, so that one run
# has both calm hours and a working set that outgrows the pools.
_NUM_RUSHED, _RUSH_START = 76, 0.98
_BLOCK_SIZE = 512
_SYSTEM_BLOCKS = 24  # the tools and the system prompt, which all conversations share
_FIRST_PROMPT, _LAST_PROMPT = 15_000, 150_000
_PERSON_SHARE = 0.1  # of the pauses, those in which the agent waits for its user and not a tool
_TOOL_PAUSE_S, _PERSON_PAUSE_S, _LONGEST_PAUSE_S = 2, 60, 900


def agent(seed: int = 0) -> Trace:
    """152 agents of 30-40 turns; prompts grow from 15,000 to 150,000 tokens; pauses up to 15 min"""
    draws, ids = random.Random(seed), itertools.count(_SYSTEM_BLOCKS)
    rushed = [draws.uniform(_RUSH_START, 1) for _ in range(_NUM_RUSHED)]
    others = [draws.random() for _ in range(_CONVERSATIONS - _NUM_RUSHED - 2)]
    starts = sorted([0, *rushed, *others, 1])
    rows = [row for i, start in enumerate(starts) for row in _conversation(i, start, draws, ids)]
    return Trace(rows, _BLOCK_SIZE)


def _conversation(
    number: int, start: float, draws: random.Random, ids: Iterator[int]
) -> Iterator[Row]:
    answers = [round(_skewed(draws, 160, 1.25, 20, 8000)) for _ in range(draws.randint(30, 40))]
    blocks = [*range(_SYSTEM_BLOCKS)]
    for turn, (length, answer) in enumerate(zip(_prompts(answers, draws), answers, strict=True)):
        blocks += itertools.islice(ids, -(-length // _BLOCK_SIZE) - len(blocks))
        row = Row(start, length, answer, blocks.copy(), conversation=number)
        yield row._replace(after=(turn - 1,), pause=_pause(draws)) if turn else row


def _prompts(answers: list[int], draws: random.Random) -> list[int]:
    """Each is the one before, its answer, and a tool's result, which is at times a whole file."""
    first, last = (round(x * draws.uniform(0.95, 1.05)) for x in (_FIRST_PROMPT, _LAST_PROMPT))
    results = [draws.lognormvariate(0, 1.3) for _ in answers[:-1]]
    scale = (last - first - sum(answers[:-1])) / sum(results)
    growth = (answer + round(scale * x) for answer, x in zip(answers[:-1], results, strict=True))
    return [*itertools.accumulate(growth, initial=first)]


def _pause(draws: random.Random) -> float:
    median = _PERSON_PAUSE_S if draws.random() < _PERSON_SHARE else _TOOL_PAUSE_S
    return _skewed(draws, median, 0.9, 1, _LONGEST_PAUSE_S)


def _skewed(draws: random.Random, median: float, sigma: float, least: float, most: float) -> float:
    return min(max(draws.lognormvariate(math.log(median), sigma), least), most)
