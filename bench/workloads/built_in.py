"""The traces that need no file. Each one's docstring is its line in `--help`."""

import itertools
import random
from collections.abc import Callable

from volery.bench.workloads.agent import agent
from volery.bench.workloads.traces import Row, Trace


def multi_turn(seed: int = 0) -> Trace:
    """16 conversations of 6 turns, which open with 256 tokens and grow by 64; 8 tokens out"""
    draws, ids = random.Random(seed), itertools.count()
    histories = [[next(ids) for _ in range(12)] for _ in range(16)]
    rows: list[Row] = []
    for _ in range(6):
        for half in (histories[:8], histories[8:]):  # so that no turn follows its last too closely
            for history in draws.sample(half, len(half)):
                history += [next(ids) for _ in range(4)]
                rows.append(Row(len(rows), 16 * len(history), 8, history.copy()))
    return Trace(rows, 16)


def long_turns(seed: int = 0) -> Trace:
    """12 histories in rotation, 10 times; they open with 1,024 tokens and grow by 32; 4-8 out"""
    # They are separate requests, so that all twelve stay in the rotation at any concurrency.
    draws, ids = random.Random(seed), itertools.count()
    histories = [[next(ids) for _ in range(62)] for _ in range(12)]
    rows: list[Row] = []
    for history in histories * 10:
        history += [next(ids), next(ids)]
        rows.append(Row(len(rows), 16 * len(history), draws.randint(4, 8), history.copy()))
    return Trace(rows, 16)


def few_shot(seed: int = 0) -> Trace:
    """128 requests over 16 prefixes of 512 tokens, in random order; 16 own tokens, 8 out"""
    groups = random.Random(seed).sample(range(16), 128, counts=[8] * 16)
    return _grouped(groups, output_length=8)


def tight(seed: int = 0) -> Trace:
    """8 interleaved groups of 16; 512 shared + 16 own tokens, 16 out"""
    return _grouped([*range(8)] * 16, output_length=16)


def _grouped(groups: list[int], output_length: int) -> Trace:
    rows = [
        Row(i, 528, output_length, [*range(32 * group, 32 * group + 32), -1 - i])
        for i, group in enumerate(groups)
    ]
    return Trace(rows, 16)


BUILT_IN: dict[str, Callable[[int], Trace]] = {
    make.__name__.replace("_", "-"): make
    for make in (multi_turn, long_turns, few_shot, tight, agent)
}
