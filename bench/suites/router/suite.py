"""`volery bench router`: what the router adds, over gRPC and over HTTP, with a fake worker.

The worker, the router and the clients each have a process. What an API *adds* is its round trip
less that of the same request sent straight to the worker.
"""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
import uvloop
from rich.table import Table

from volery.bench.suites.router import costs
from volery.bench.suites.router.callers import PROMPT, DirectCaller, GrpcCaller, HttpCaller
from volery.bench.suites.router.fake_worker import FakeWorker, Pace
from volery.common.hub import find_model
from volery.common.text.tokenizer import load_tokenizer
from volery.protos.wire.channel import HEARTBEAT_S
from volery.protos.wire.frames import Endpoint

Report = dict[str, Any]
Streamer = Callable[[str, int], AsyncIterator[int]]

STREAMS, SECONDS, CALLS = 1000, 8, 2000


def run_benchmark(model: str, scale: float = 1, step_s: float = 0.02) -> Report:
    """Each stream is offered a token every `step_s`."""
    with (
        _process(_work, 1, Pace(step_s)) as (_, (endpoint,)),
        _process(_route, model, [endpoint]) as (router, ports),
    ):
        return uvloop.run(_measure(endpoint, ports, psutil.Process(router.pid), scale, step_s))


def measure_costs(model: str, scale: float, rounds: int) -> Report:
    count, tokenizer = (
        max(round(costs.WORKERS * scale), 1),
        load_tokenizer(find_model(model, weights=False)),
    )

    async def measure() -> list[Report]:
        async def set_pace(pace: Pace) -> None:
            workers.pipe.send(pace)
            await asyncio.sleep(HEARTBEAT_S)

        fronts: dict[str, Any] = {"gRPC": GrpcCaller(ports[0]), "HTTP": HttpCaller(ports[1])}
        process = psutil.Process(router.pid)
        return [
            await costs.measure(
                process, fronts, set_pace, count, lambda x: len(tokenizer.encode(x)), scale
            )
            for _ in range(rounds)
        ]

    with (
        _process(_work, count, Pace(1)) as (workers, endpoints),
        _process(_route, model, endpoints) as (router, ports),
    ):
        found = costs.medians(each := uvloop.run(measure()))
    estimates = {front: costs.estimate(own) for front, own in found.items()}
    return {"workers": count, "microseconds": found, "estimate": estimates, "rounds": each}


async def _measure(
    worker: Endpoint, ports: tuple[int, int], router: psutil.Process, scale: float, step_s: float
) -> Report:
    streams, tokens = max(round(STREAMS * scale), 2), max(round(scale * SECONDS / step_s), 8)
    fronts: dict[str, Any] = {"gRPC": GrpcCaller(ports[0]), "HTTP": HttpCaller(ports[1])}
    callers = {**fronts, "direct": DirectCaller(worker)}
    times: dict[str, list[float]] = {name: [] for name in callers}
    for _ in range(20):  # they take turns
        for name, caller in callers.items():
            for _ in range(max(round(CALLS * scale / 20), 1)):
                start = time.perf_counter()
                await caller.call(PROMPT)
                times[name].append(1e3 * (time.perf_counter() - start))
    direct, rows = statistics.median(times["direct"]), []
    for name, front in fronts.items():
        median = statistics.median(times[name])
        row = {"front": name, "call_p50_ms": median, "added_ms": median - direct}
        rows.append(row | await _relay(front.stream, streams, tokens, router))
    return {"streams": streams, "offered_tokens_per_s": streams / step_s, "fronts": rows}


async def _relay(stream: Streamer, count: int, tokens: int, router: psutil.Process) -> Report:
    async def read() -> list[float]:
        pieces = [(time.perf_counter(), length) async for length in stream(PROMPT, tokens)]
        if sum(length for _, length in pieces) != tokens:
            raise RuntimeError("a stream lost tokens")
        return [b - a for (a, _), (b, _) in pairwise(pieces)]

    start, before = time.perf_counter(), sum(router.cpu_times()[:2])
    gaps = sorted(
        gap for each in await asyncio.gather(*(read() for _ in range(count))) for gap in each
    )
    seconds = time.perf_counter() - start
    return {
        "tokens_per_s": count * tokens / seconds,
        "gap_p50_ms": 1e3 * gaps[len(gaps) // 2],
        "gap_p99_ms": 1e3 * gaps[len(gaps) * 99 // 100],
        "router_cpu": (sum(router.cpu_times()[:2]) - before) / seconds,
    }


class _Child(NamedTuple):
    pid: int | None
    pipe: Connection


@contextlib.contextmanager
def _process(main: Callable[..., Awaitable[None]], *args: object) -> Iterator[tuple[_Child, Any]]:
    """`main` starts something, sends its address down the pipe, and lives until that closes."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=_child, args=(main, theirs, *args))
    child.start()
    try:
        theirs.close()
        yield _Child(child.pid, ours), ours.recv()
    finally:
        child.terminate()
        child.join()


def _child(main: Callable[..., Any], *args: object) -> None:
    with contextlib.suppress(EOFError):
        uvloop.run(main(*args))


async def _work(pipe: Connection, count: int, pace: Pace) -> None:
    workers = [FakeWorker(f"fake-{number}", pace) for number in range(count)]
    pipe.send([await worker.start() for worker in workers])
    while pace := await asyncio.to_thread(pipe.recv):
        for worker in workers:
            worker.pace = pace


async def _route(pipe: Connection, model: str, endpoints: list[Endpoint]) -> None:
    from volery.router.limits.process import tune_process
    from volery.router.options import ApiOptions, RouterOptions
    from volery.router.served_model import ModelPlan
    from volery.router.service import RouterService

    async def discover() -> list[Endpoint]:
        return endpoints

    service = RouterService(RouterOptions(), ":memory:", "")
    service.models.offer(
        served := await service.link(ModelPlan(name=model, source=model), discover)
    )
    await service.start(ApiOptions(grpc_port=0, http_port=0))
    await served.fleet.until(lambda: len(served.links) == len(endpoints))
    tune_process()
    pipe.send((service.grpc_port, service.http_port))
    await asyncio.to_thread(pipe.recv)


def as_table(report: Report) -> Table:
    headers = "call p50", "added", "tokens/s", "gap p50", "p99", "router CPU"
    table = Table("", *headers, box=None, caption_justify="left", pad_edge=False)
    cells = (
        "{front}|{call_p50_ms:.2f} ms|{added_ms:.2f} ms|{tokens_per_s:,.0f}|"
        "{gap_p50_ms:.0f} ms|{gap_p99_ms:.0f} ms|{router_cpu:.0%}"
    )
    for row in report["fronts"]:
        table.add_row(*cells.format(**row).split("|"))
    table.caption = "{streams:,} streams, offered {offered_tokens_per_s:,.0f} tokens/s.".format(
        **report
    )
    return table


def costs_as_table(report: Report) -> Table:
    found = report["microseconds"]
    table = Table("us of CPU for each", *found, box=None, caption_justify="left", pad_edge=False)
    for name in found["gRPC"]:
        table.add_row(name.replace("_", " "), *(f"{own[name]:,.2f}" for own in found.values()))
    routers = (str(x["routers"] or "-") for x in report["estimate"].values())
    table.add_row("estimated routers", *routers)
    table.caption = f"The estimate is for {costs.WORKERS} GPUs and a million tokens a second."
    if any(min(own.values()) < 0 for own in found.values()):
        table.caption += " A cost below 0 is noise, and gives none: use more --rounds."
    return table
