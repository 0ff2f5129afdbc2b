"""Runs one workload under several ways of batching, a step of each in turn.

Each contender has its own engine and its own clock, which runs only during its steps. A machine
whose speed drifts from second to second thus slows all of them alike.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from volery.bench.baselines.longest_prefix import LongestPrefixQueue
from volery.bench.workloads.synthetic import Generation
from volery.protos.api.request import Request
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.engine import Engine
from volery.workers.engine.scheduling.batching import make_queue
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions


class Way(NamedTuple):
    policy: str  # a `batching` setting, or "longest-prefix"
    shared_attention: bool = True

    def __str__(self) -> str:
        return self.policy + ", plain attention" * (not self.shared_attention)


class Contender:
    def __init__(self, model: Model, way: Way, options: EngineOptions, work: Generation) -> None:
        self.way, self.seconds, self.scheduler_seconds = way, 0.0, 0.0
        options = replace(options, shared_attention=way.shared_attention, speculate="off")
        self.engine = Engine(model.decoder, model.vocabulary, options)
        scheduler, on_gpu = self.engine.scheduler, model.decoder.on_gpu
        if way.policy == "longest-prefix":
            scheduler.queue = LongestPrefixQueue(scheduler.blocks)
        else:
            options = replace(options, batching=way.policy)  # type: ignore[arg-type]
            scheduler.queue = make_queue(options, scheduler.blocks, lambda: self.seconds, on_gpu)
        for name in ("add", "schedule", "update", "remove"):
            setattr(scheduler, name, self._timed(getattr(scheduler, name)))
        self.engine.runner.groups = self._timed(self.engine.runner.groups)  # type: ignore[method-assign]

        self.tokens: list[list[int]] = [[] for _ in work.prompts]
        self._first_token_seconds: list[float] = []
        self._prompt_tokens, self._cached_tokens = sum(map(len, work.prompts)), 0
        start = time.perf_counter()
        for i, (prompt, length) in enumerate(zip(work.prompts, work.output_lengths, strict=True)):
            params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=length)
            self.engine.add(Request(str(i), prompt, params))
        self.seconds = time.perf_counter() - start

    def step(self) -> None:
        start = time.perf_counter()
        outputs = self.engine.step()
        self.seconds += time.perf_counter() - start
        for output in outputs:
            if not (tokens := self.tokens[int(output.request_id)]):
                self._first_token_seconds.append(self.seconds)
                self._cached_tokens += output.cached_tokens
            tokens += output.token_ids

    def row(self) -> dict[str, Any]:
        firsts = self._first_token_seconds
        return {
            "contender": str(self.way),
            "seconds": self.seconds,
            "tokens_per_s": sum(map(len, self.tokens)) / self.seconds,
            "ttft_p50_s": statistics.median(firsts),
            "ttft_p99_s": firsts[len(firsts) * 99 // 100],
            "scheduler_share": self.scheduler_seconds / self.seconds,
            "hit_rate": self._cached_tokens / self._prompt_tokens,
            "stop_share": self.engine.usage().stop_share,
        }

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            self.scheduler_seconds += time.perf_counter() - start
            return result

        return timed


def step_race(
    title: str, model: Model, ways: list[Way], options: EngineOptions, work: Generation
) -> list[dict[str, Any]]:
    """One row for each way. `agreement` is the share of requests with the first way's tokens.

    On a GPU, whose speed holds steady and whose memory would not hold all the pools, they run one
    after another.
    """
    on_gpu = model.decoder.on_gpu
    rows, tokens = {}, {}
    for heat in [[way] for way in ways] if on_gpu else [ways]:
        running = [Contender(model, way, options, work) for way in heat]
        while running:
            (behind := min(running, key=lambda x: x.seconds)).step()
            if not behind.engine.busy:
                running.remove(behind)
                rows[behind.way], tokens[behind.way] = behind.row(), behind.tokens
                print(f"{title}: {behind.way} took {behind.seconds:.2f} s", file=sys.stderr)
        del behind
        gc.collect()  # the timers make a cycle, which holds the pool
    for way, row in rows.items():
        row["agreement"] = statistics.mean(map(list.__eq__, tokens[way], tokens[ways[0]]))
    return [rows[way] for way in ways]
