"""Sends each case beside a stream, and notes what it did to the stream and to the cluster."""

import contextlib
import multiprocessing
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil
from rich.table import Table
from rich.text import Text

from volery.bench.harness.child import listener
from volery.bench.suites.overload.crowds import crowd_cases
from volery.bench.suites.overload.raw_client import RawClient
from volery.bench.suites.overload.requests import Case, request_cases
from volery.client import Client
from volery.router.limits.process import allow_many_connections

Report = dict[str, Any]

_SETTLING_S = 120


def run_limits(
    client: RawClient, stream_key: str, cluster: psutil.Process, only: str = ""
) -> Report:
    """`only` is a regular expression for the cases' names."""
    allow_many_connections()
    router, (worker,) = listener(cluster, client.grpc_port), client.status().workers
    cases = (x for x in (*request_cases(client), *crowd_cases(client)) if re.search(only, x.name))
    with _stream(client.address, stream_key, router.pid) as (worst, watcher):
        rows = [_try(case, client, worst) for case in cases]
        stream_lived = watcher.is_alive()
    status = client.status()
    same = router.is_running() and [x.pid for x in status.workers] == [worker.pid]
    return {
        "cases": rows,
        "longest_pause_s": max((x["pause_s"] for x in rows), default=0),
        "wrong": [x["case"] for x in rows if not x["as_expected"]],
        "all_lived": stream_lived and same and not status.moves,
    }


def _try(case: Case, client: RawClient, worst: Any) -> Report:
    worst[:], start = (0, 0), time.perf_counter()
    outcome = case.send()
    while client.status().open_requests > 1 and time.perf_counter() < start + _SETTLING_S:
        time.sleep(0.05)
    time.sleep(0.1)  # for the token that ends a pause
    pause_s, memory = worst
    figures = f"{1e3 * pause_s:.0f} ms, {memory / 1e6:,.0f} MB"
    print(f"{case.name}: {figures}: {outcome[:100] or 'served'}", file=sys.stderr)
    return {
        "case": case.name,
        "outcome": outcome,
        "as_expected": bool(re.search(case.expected, outcome)),
        "seconds": time.perf_counter() - start,
        "pause_s": pause_s,
        "router_mb": memory / 1e6,
    }


@contextlib.contextmanager
def _stream(address: str, key: str, router_pid: int) -> Iterator[tuple[Any, Any]]:
    """In a process of its own. The array has its longest pause, and the router's most memory."""
    context = multiprocessing.get_context("spawn")
    worst = context.Array("d", 2)
    watcher = context.Process(target=_watch, args=(address, key, router_pid, worst), daemon=True)
    watcher.start()
    try:
        while not worst[1] and watcher.is_alive():
            time.sleep(0.1)
        yield worst, watcher
    finally:
        watcher.terminate()
        watcher.join()


def _watch(address: str, key: str, router_pid: int, worst: Any) -> None:
    """A pause is counted in the router's CPU time, so a wait for a core does not lengthen it."""
    router = psutil.Process(router_pid)
    with Client(address, key) as client:
        while True:
            last = None
            for _ in client.stream([7], ignore_eos=True, temperature=0, bid=1):
                now = time.perf_counter(), sum(router.cpu_times()[:2])
                pause_s = min(now[0] - last[0], now[1] - last[1]) if last else 0
                worst[:], last = (
                    (max(worst[0], pause_s), max(worst[1], router.memory_info().rss)),
                    now,
                )


def as_table(report: Report) -> Table:
    table = Table("input", "outcome", "took", "pause", "router", box=None, caption_justify="left")
    for x in report["cases"]:
        outcome = "WRONG: " * (not x["as_expected"]) + (x["outcome"][:70] or "served")
        figures = (
            f"{x['seconds']:.1f} s",
            f"{1e3 * x['pause_s']:.0f} ms",
            f"{x['router_mb']:,.0f} MB",
        )
        table.add_row(x["case"], Text(outcome), *figures)
    table.caption = (
        f"The stream's longest pause was {1e3 * report['longest_pause_s']:.0f} ms of the router's "
        f"CPU. Wrong outcomes: {len(report['wrong'])}. All processes lived: {report['all_lived']}."
    )
    return table
