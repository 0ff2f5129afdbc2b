"""`volery bench auction`: orders of a round, autobidders' spending, and the cost of pricing."""

import asyncio
import gc
import random
import statistics
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rich.table import Table

from volery.bench.simulator.outcomes import summarise
from volery.bench.simulator.simulation import Simulation
from volery.bench.simulator.worker import Hardware
from volery.bench.suites.auction.budgets import pace_budgets
from volery.bench.suites.auction.welfare import (
    BLIND,
    CACHES,
    CONTENDERS,
    SORTED,
    Judge,
    Shape,
    engine_options,
)
from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.frames import Welcome
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Demand, Ticket
from volery.router.scheduling.worker_view import WorkerView
from volery.workers.options import EngineOptions

Report = dict[str, Any]

SIMULATED = Shape(workers=4, waves=8, shared=128, own=4, output_tokens=16)
LIVE = Shape(workers=1, waves=2, shared=10, own=1, output_tokens=2)


def run_benchmark(parts: Collection[str], model: str, scale: float = 1) -> Report:
    report: Report = {"scale": scale}
    for part, shape in (("simulated", SIMULATED), ("live", LIVE)):
        if part in parts:
            shape = shape._replace(waves=max(round(shape.waves * scale), 1))
            report[part] = {
                cache: [
                    contend(name, shape, cache, model if part == "live" else None)
                    for name in CONTENDERS
                ]
                for cache in (CACHES[:2] if part == "live" else CACHES)
            }
    if "budgets" in parts:
        report["budgets"] = pace_budgets(max(round(20_000 * scale), 100))
    if "pricing" in parts:
        sizes = (1000, 100), (10_000, 100), (10_000, 1000)
        report["pricing"] = [_price(max(round(n * scale), 2), tenants) for n, tenants in sizes]
    return report


def contend(name: str, shape: Shape, cache: str, model: str | None = None) -> Report:
    pool, traces = shape.pool(cache), shape.traces(cache)
    options = engine_options(name, EngineOptions(kv_tokens=pool, max_step_tokens=shape.step_tokens))
    judge = Judge(name)
    if model:
        from volery.bench.suites.auction.live import LiveWorker

        outcomes = asyncio.run(LiveWorker(model, options, judge).run(*traces))
    else:
        hardware = Hardware(
            speeds=[1] * shape.workers,
            kv_tokens=pool,
            block_size=16,
            step_tokens=shape.step_tokens,
            options=options,
        )
        simulation = Simulation(hardware, judge)
        _, outcomes = map(simulation.run, traces)
    print(f"{'live' if model else 'simulated'}, {cache}: {name}", file=sys.stderr)
    return {"contender": name} | judge.verdict() | summarise(outcomes, ())


def _price(requests: int, tenants: int) -> Report:
    """The median time to build the tree, order it and price it. Prompts are 2,000 tokens: a system
    prompt that all share, a prefix for each 16 requests or so, and a part of their own."""
    draws, dispatcher = random.Random(0), Dispatcher(RouterOptions())
    about = Welcome(ModelLimits(0, 1 << 20, 1 << 20), {}, block_size=16, step_tokens=8192)
    view = WorkerView("w0", about, dispatcher.index)

    def chain(blocks: int) -> list[int]:
        return [draws.getrandbits(64) for _ in range(blocks)]

    system, times = chain(20), []
    prefixes = [system + chain(100) for _ in range(-(-requests // 16))]
    for _ in range(11):
        members = [
            Ticket(
                Demand(
                    prompt_tokens=2000,
                    hashes=draws.choice(prefixes) + chain(4),
                    tenant=f"t{draws.randrange(tenants)}",
                ),
                bid=round(1e6 * draws.expovariate(1)),
            )
            for _ in range(requests)
        ]
        gc.collect()  # tickets that have waited for a round are not young garbage
        start = time.perf_counter()
        dispatcher.order(members, view)
        times.append(time.perf_counter() - start)
    return {"requests": requests, "tenants": tenants, "ms": 1e3 * statistics.median(times)}


def as_table(report: Report) -> Table:
    headers = "welfare", "of sorted", "hits", "req/s", "TTFT", "p99", "revenue"
    table = Table(
        "",
        "order",
        *headers,
        box=None,
        caption_justify="left",
        pad_edge=False,
        collapse_padding=True,
    )
    for part in ("simulated", "live"):
        for cache, rows in report.get(part, {}).items():
            welfare = {row["contender"]: row["welfare_per_value"] for row in rows}
            for row, title in zip(rows, [part, cache, *[""] * len(rows)], strict=False):
                table.add_row(
                    title,
                    row["contender"],
                    f"{row['welfare_per_value'] / welfare[BLIND] - 1:+.1%}",
                    f"{row['welfare_per_value'] / welfare[SORTED]:.1%}",
                    *(f"{row['hit_rate']:.1%}", f"{row['requests_per_s']:,.1f}"),
                    *(f"{row[key]:.1f}" for key in ("ttft_mean_s", "ttft_p99_s", "revenue")),
                )
    notes = ["Welfare is against bid-blind; times are in seconds."] * bool(table.rows)
    paced = "A budget of {budget:,.0f} was {spent:.1%} spent, {first_half:.0%} of it by half time."
    notes += [paced.format(**x) for x in report.get("budgets", ())]
    notes += [
        "A round of {requests:,} from {tenants:,} tenants is priced in {ms:.1f} ms.".format(**x)
        for x in report.get("pricing", ())
    ]
    table.caption = "\n".join(notes)
    return table


def plot(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 4), layout="constrained")).subplots()
    axes.plot([0, 100], [0, 100], color="grey", ls="--", lw=1, label="even spending")
    for x in report["budgets"]:
        axes.plot([100 * share for share in x["curve"]], label=f"a budget of {x['budget']:,.0f}")
    axes.set(xlabel="period gone, %", ylabel="budget spent, %", title="Autobidders, simulated")
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)
