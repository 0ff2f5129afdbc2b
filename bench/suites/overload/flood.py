"""`volery bench overload`: many times what a cluster can serve, long prompts among it."""

import asyncio
import contextlib
import gc
import random
import statistics
import sys
import time
from typing import Any

import grpc
import psutil
from rich.table import Table

from volery.bench.suites.chaos.suite import becomes_idle
from volery.client import AsyncClient
from volery.client.connection import open_aio_channel
from volery.protos import volery_pb2 as pb
from volery.protos.volery_pb2_grpc import VoleryStub

Report = dict[str, Any]

_WORDS = "the owl and a wren sang over sea cliffs while rain fell on old stone walls".split()  # noqa: SIM905
_SHORT_WORDS, _LONG_WORDS, _LONG_EVERY, _OUTPUT_TOKENS = 32, 1000, 20, 8
_PARAMS = pb.SamplingParams(max_tokens=_OUTPUT_TOKENS, ignore_eos=True)
_WINDOWS = 5


class Overload:
    """Work is tokens computed, in and out. The peak is measured before and after, with just enough
    requests open to fill the queue by half."""

    def __init__(self, address: str, cluster: psutil.Process, concurrency: int) -> None:
        self._address, self._cluster, self._concurrency = address, cluster, concurrency
        self._draws = random.Random(0)
        self._done: list[tuple[float, int]] = []  # when, and how many tokens
        self._refusals_ms: list[float] = []
        self._failures: list[str] = []

    async def run(self, seconds: float, factor: float) -> Report:
        # It is cheaper than the client, and belongs to the loop that it is made on.
        self._stub = VoleryStub(open_aio_channel(self._address))
        before, rate = await self._peak(seconds / _WINDOWS)
        print(f"{factor * rate:,.0f} requests/s for {seconds:g} s", file=sys.stderr)
        gc.freeze()  # or this process's own pauses would count as the router's
        start, memory, own_cpu = time.perf_counter(), [], time.process_time()
        async with asyncio.TaskGroup() as group:
            for window in range(1, _WINDOWS + 1):
                due = start + (window - 1) * seconds / _WINDOWS
                while (
                    due := due + self._draws.expovariate(factor * rate)
                ) < start + window * seconds / _WINDOWS:
                    await asyncio.sleep(due - time.perf_counter())
                    group.create_task(self._ask())
                memory.append(await asyncio.to_thread(self._memory_mb))
        own_cpu = (time.process_time() - own_cpu) / seconds
        work = self._work(start)
        async with AsyncClient(self._address) as client:
            idle = await becomes_idle(client)
        after, _ = await self._peak(seconds / _WINDOWS)
        refusals = sorted(self._refusals_ms) or [0.0]
        return {
            "offered_per_s": factor * rate,
            "peak_tokens_per_s": [before, after],
            "tokens_per_s": work,
            "of_peak": work / statistics.fmean([before, after]),
            "generator_cores": own_cpu,
            "refused": len(self._refusals_ms),
            "refusal_p50_ms": refusals[len(refusals) // 2],
            "refusal_p99_ms": refusals[len(refusals) * 99 // 100],
            "failures": self._failures,
            "memory_mb": memory,
            "idle_after": idle,
        }

    async def _peak(self, seconds: float) -> tuple[float, float]:
        """Tokens and requests a second."""
        start, done = time.perf_counter(), len(self._done)

        async def keep_asking() -> None:
            while time.perf_counter() < start + seconds:
                await self._ask()

        await asyncio.gather(*(keep_asking() for _ in range(self._concurrency)))
        return self._work(start), (len(self._done) - done) / (time.perf_counter() - start)

    async def _ask(self) -> None:
        words = _SHORT_WORDS if self._draws.randrange(_LONG_EVERY) else _LONG_WORDS
        prompt, start = " ".join(self._draws.choices(_WORDS, k=words)), time.perf_counter()
        try:
            reply = await self._stub.Generate(pb.GenerateRequest(text=prompt, params=_PARAMS))
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._refusals_ms.append(1e3 * (time.perf_counter() - start))
            else:
                self._failures.append(str(error))
        else:
            tokens = reply.prompt_tokens - reply.cached_tokens + len(reply.choices[0].token_ids)
            self._done.append((time.perf_counter(), tokens))

    def _work(self, start: float) -> float:
        """Up to the end of the last request: a fixed window would cut off those that are begun."""
        tokens = sum(tokens for at, tokens in self._done if at >= start)
        return tokens / (self._done[-1][0] - start)

    def _memory_mb(self) -> float:
        total = 0
        for process in self._cluster.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total / 1e6


def as_table(report: Report) -> Table:
    table, memory = Table(box=None, show_header=False), report["memory_mb"]
    for name, text in {
        "offered": "{offered_per_s:,.0f} requests/s, which took {generator_cores:.2f} of a core",
        "completed": "{tokens_per_s:,.0f} tokens/s, {of_peak:.0%} of the peak",
        "peak": "{peak_tokens_per_s[0]:,.0f} before, {peak_tokens_per_s[1]:,.0f} after",
        "refusals": "{refused:,}; p50 {refusal_p50_ms:.1f} ms, p99 {refusal_p99_ms:.1f} ms",
        "other failures": str(len(report["failures"])),
        "memory": ", ".join(f"{x:,.0f}" for x in memory) + " MB",
        "idle afterwards": "{idle_after}",
    }.items():
        table.add_row(name, text.format(**report))
    return table
