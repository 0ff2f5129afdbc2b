"""What Feather's bookkeeping costs on the host."""

import random
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from volery.bench.suites.feather.stepping import Contender, Way
from volery.bench.workloads.synthetic import Draws, Generation
from volery.workers.engine.scheduling.feather.queue import CHUNK_BLOCKS
from volery.workers.engine.scheduling.feather.tree import ChunkedHashTree
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions

_GROUPS, _RUNNING = 100, 256
_CHUNKS = 5000 // (CHUNK_BLOCKS * EngineOptions().block_size)


def tree_costs(scale: float = 1) -> dict[str, float]:
    """Microseconds a request for insert, find, add and finish, with a queue that stays full.

    The baseline matches the whole queue against the running requests' hashes once for each request
    that it starts. Both are given the hashes, and the rounds take turns.
    """
    sizes = {"few": max(round(1000 * scale), 2), "many": max(round(10_000 * scale), 20)}
    rounds: dict[str, list[float]] = {"few": [], "many": [], "afresh": []}
    for seed in range(5):
        requests = _requests(3 * sizes["many"], seed)
        for name, waiting in sizes.items():
            rounds[name].append(_cycle(requests[: waiting + 2 * sizes["many"]], waiting))
        rounds["afresh"].append(_match_afresh(requests[: sizes["many"]]))
    return {f"{name}_us": 1e6 * statistics.median(times) for name, times in rounds.items()} | sizes


def _requests(count: int, seed: int) -> list[list[int]]:
    """5,000 tokens each, of which all but the last chunk belong to one of 100 groups."""
    draws = random.Random(seed)
    prefixes = [[draws.getrandbits(64) for _ in range(_CHUNKS - 1)] for _ in range(_GROUPS)]
    return [[*draws.choice(prefixes), draws.getrandbits(64)] for _ in range(count)]


def _cycle(requests: list[list[int]], waiting: int) -> float:
    tree: ChunkedHashTree[int] = ChunkedHashTree()
    for number in range(waiting):
        tree.insert(number, requests[number])
    running: deque[int] = deque()
    start = time.perf_counter()
    for number in range(waiting, len(requests)):
        tree.insert(number, requests[number])
        running.append(best := tree.find_best())
        tree.add(best)
        if len(running) > _RUNNING:
            tree.remove(running.popleft())
    return (time.perf_counter() - start) / (len(requests) - waiting)


def _match_afresh(waiting: list[list[int]]) -> float:
    """The running requests are of one or two groups, as Feather's would be."""
    working_set = {key for keys in sorted(waiting)[: len(waiting) // _GROUPS + 1] for key in keys}

    def missing(keys: Sequence[int]) -> int:
        for depth, key in enumerate(keys):
            if key not in working_set:
                return len(keys) - depth
        return 0

    start = time.perf_counter()
    min(waiting, key=missing)
    return time.perf_counter() - start


def step_costs(model: Model, scale: float = 1) -> dict[str, Any]:
    """The scheduler's mean time in the steps of a real engine that runs 256 sequences, while as
    many again wait and one ends every other step. It counts choosing, admitting, freeing and
    grouping for attention. Its data is cold then, as the model has run in between."""
    d = Draws(model.decoder.config.vocab_size, 0, scale)
    prefix, running = d.ids(128), d.size(_RUNNING)
    work = Generation(
        [prefix + d.ids(1, 16) for _ in range(2 * running)],
        [10 + 2 * i if i < 16 else 64 for i in range(2 * running)],
    )
    options = EngineOptions(max_running=running, kv_tokens=running * 96 + 256, speculate="off")
    contender = Contender(model, Way(options.batching), options, work)
    while sum(map(bool, contender.tokens)) < running:
        contender.step()
    before, steps = (contender.scheduler_seconds, contender.seconds), 32
    for _ in range(steps):
        contender.step()
    scheduling, whole = contender.scheduler_seconds - before[0], contender.seconds - before[1]
    return {"running": running, "ms": 1e3 * scheduling / steps, "share": scheduling / whole}
