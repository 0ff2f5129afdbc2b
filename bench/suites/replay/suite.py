"""`volery bench replay`: a trace on a live cluster, beside what the simulator makes of it."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable
from typing import Any

import grpc
from rich.table import Table

from volery.bench.simulator.outcomes import Outcome, summarise
from volery.bench.simulator.simulation import Simulation
from volery.bench.simulator.step_costs import StepCosts
from volery.bench.simulator.worker import Hardware
from volery.bench.workloads.pacing import Due, Pacing
from volery.bench.workloads.traces import Row, Trace, token_ids
from volery.client import AsyncClient
from volery.client.errors import VoleryError
from volery.protos.api.errors import SetupError
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher
from volery.workers.options import EngineOptions

Report = dict[str, Any]


class Replay:
    """Each replay has a cache salt of its own, so it starts cold on a cluster that is not."""

    def __init__(self, clients: list[AsyncClient], trace: Trace, concurrency: int | None) -> None:
        """Each request takes one of the `clients` at random. `Pacing` says when."""
        self._draws = random.Random(0)
        self._clients, self._trace, self._concurrency = clients, trace, concurrency
        self._salt = secrets.token_hex(8)
        self._start = time.perf_counter()

    async def run(self, progress: Callable[[int], object] = lambda count: None) -> Report:
        status = await self._clients[0].status()
        workers = [x for x in status.workers if x.kv_blocks_total and x.model in ("", status.model)]
        if not workers:
            raise SetupError("the cluster has no worker that generates")
        room = min(worker.max_context for worker in workers)
        trace = self._trace.only(lambda row: row.input_length + row.output_length <= room)
        if not trace.rows:
            raise SetupError(f"no request of the trace fits {room:,} tokens; lower --block-tokens")
        hardware = Hardware(
            speeds=[1] * len(workers),
            kv_tokens=workers[0].kv_blocks_total * workers[0].block_size,
            block_size=workers[0].block_size,
            step_tokens=workers[0].max_step_tokens,
            options=EngineOptions(batching=workers[0].batching),  # type: ignore[arg-type]
            host_kv_tokens=workers[0].host_kv_tokens,
            disk_kv_tokens=workers[0].disk_kv_tokens,
            costs=await self._calibrate(len(workers), min(workers[0].max_step_tokens, room // 2)),
        )
        live = summarise(await self._send_all(trace, progress), [worker.id for worker in workers])

        options = {name: getattr(status, name) for name in ("placement", "round_size", "admission")}
        simulation = Simulation(
            hardware, *(Dispatcher(RouterOptions(**options)) for _ in self._clients)
        )
        outcomes = simulation.run(trace, self._concurrency)
        simulated = summarise(outcomes, simulation.workers)
        return live | {"refused": len(self._trace.rows) - live["requests"], "simulated": simulated}

    async def _calibrate(self, workers: int, tokens: int) -> StepCosts:
        """One prompt and a few decode steps on each worker. They also warm it up."""
        size, steps = self._trace.block_size, min(tokens, 8)
        rows = [Row(0, tokens, steps, [2**40 + i] * -(-tokens // size)) for i in range(workers)]
        probes = await asyncio.gather(*(self._send(Outcome(row, self._now())) for row in rows))
        step_s = min(x.ended - x.first_token for x in probes) / max(steps - 1, 1)
        token_s = min(x.ttft for x in probes) / tokens
        return StepCosts(step_ms=1e3 * step_s, token_us=1e6 * token_s, pair_ns=0, kv_ns=0)

    async def _send_all(self, trace: Trace, progress: Callable[[int], object]) -> list[Outcome]:
        self._start, pacing = time.perf_counter(), Pacing(trace, self._concurrency)
        outcomes: list[Outcome] = []

        def send(requests: list[Due]) -> None:
            for seconds, index in requests:
                group.create_task(send_in(seconds, index))

        async def send_in(seconds: float, index: int) -> None:
            await asyncio.sleep(seconds)
            outcomes.append(outcome := Outcome(trace.rows[index], self._now()))
            progress(len(outcomes))
            try:
                await self._send(outcome)
            except VoleryError as error:
                refused = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                if not refused or outcome.row.conversation is None:
                    raise
                outcome.worker = ""
            send(pacing.end(index))

        try:
            async with asyncio.TaskGroup() as group:
                send(pacing.begin())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return outcomes

    async def _send(self, outcome: Outcome) -> Outcome:
        prompt = token_ids(row := outcome.row, self._trace.block_size)
        outcome.arrived = self._now()  # making the prompt is none of the cluster's time
        async for piece in self._draws.choice(self._clients).stream(
            prompt,
            max_tokens=row.output_length,
            temperature=0,
            ignore_eos=True,
            cache_salt=self._salt,
        ):
            outcome.first_token = outcome.first_token or self._now()
            outcome.cached_tokens, outcome.worker = piece.cached_tokens, piece.worker
        outcome.ended = self._now()
        return outcome

    def _now(self) -> float:
        return time.perf_counter() - self._start


def as_table(report: Report) -> Table:
    headers = "requests/s", "ratio", "hits", "simulated", "busiest", "TTFT mean", "p99"
    table = Table("cluster", *headers, box=None, caption_justify="left", pad_edge=False)
    first = report["runs"][0]
    for run in report["runs"]:
        table.add_row(
            run["cluster"],
            f"{run['requests_per_s']:,.2f}",
            f"{run['requests_per_s'] / first['requests_per_s']:.2f}",
            *(f"{x['hit_rate']:.1%}" for x in (run, run["simulated"])),
            f"{run['load_max_over_mean']:.2f}",
            *(f"{run[key]:.2f} s" for key in ("ttft_mean_s", "ttft_p99_s")),
        )
    table.caption = "{requests:,} requests; {refused:,} too long or refused.".format(**first)
    return table
