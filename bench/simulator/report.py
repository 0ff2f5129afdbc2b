"""`volery simulate`: a trace on a simulated cluster, as figures, a table and a plot."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.table import Table

from volery.bench.simulator.outcomes import Outcome, hit_rate, summarise
from volery.bench.simulator.simulation import Simulation, pooled_hit_rate
from volery.bench.simulator.worker import Hardware
from volery.bench.workloads.traces import Trace
from volery.protos.api.errors import SetupError
from volery.protos.wire.frames import SOURCES
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher

Report = dict[str, Any]

_PLOT_POINTS = 40


def simulate(
    trace: Trace,
    hardware: Hardware,
    options: RouterOptions,
    *,
    load: float = 0.7,
    concurrency: int | None = None,
    seed: int = 0,
    routers: int = 1,
    stale_s: float = 0,
    progress: Callable[[int], object] = lambda count: None,
) -> tuple[Report, list[Outcome]]:
    """`load` is a share of the capacity with no cache hits. `concurrency` overrides it.

    It sets when conversations start. Their later turns come when the cluster has answered.
    """
    if not (seconds := hardware.uncached_seconds(trace)):
        raise SetupError(f"no request of the trace fits a pool of {hardware.kv_tokens:,} tokens")
    dispatchers = [Dispatcher(options) for _ in range(routers)]
    simulation = Simulation(hardware, *dispatchers, seed=seed, stale_s=stale_s)
    outcomes = simulation.run(trace.stretched(seconds / load), concurrency, progress)
    as_they_came = Trace([x.row for x in outcomes], trace.block_size)
    report = {
        "simulated": True,
        "policy": options.placement,
        "workers": len(hardware.speeds),
        "routers": routers,
        "stale_s": stale_s if routers > 1 else 0,
        "kv_tokens": hardware.kv_tokens,
        "block_size": hardware.block_size,
        "load": None if concurrency else load,
        "concurrency": concurrency,
        "seed": seed,
        "costs": asdict(hardware.costs),
        "pooled_hit_rate": pooled_hit_rate(as_they_came, hardware),
        "preemptions": sum(x.scheduler.num_preemptions for x in simulation.workers.values()),
    }
    if hardware.tier_blocks:
        loaded = sum(
            (x.tiers.num_loaded for x in simulation.workers.values() if x.tiers), Counter()
        )
        report |= {
            "host_kv_tokens": hardware.host_kv_tokens,
            "disk_kv_tokens": hardware.disk_kv_tokens,
            "copy_costs": asdict(hardware.copy_costs),
            "loaded_tokens": {source.name.lower(): loaded[source] for source in SOURCES},
        }
    if trace.num_conversations:
        report |= {
            "conversations": trace.num_conversations,
            "prompt_mean_tokens": statistics.fmean(row.input_length for row in trace.rows),
            "rate": None if concurrency else len(trace.rows) * load / seconds,
        }
    return report | summarise(outcomes, simulation.workers), outcomes


def as_table(report: Report) -> Table:
    title = "Simulated: {policy}, {workers} x {kv_tokens:,} tokens".format(**report)
    title += ", {routers} routers".format(**report) * (report["routers"] > 1)
    table = Table(title=title, title_justify="left", box=None, show_header=False, pad_edge=False)
    if "conversations" in report:
        text = "{conversations:,}, with prompts of {prompt_mean_tokens:,.0f} tokens on average"
        text += "; --rate {rate:.4g}" if report["rate"] else ""
        table.add_row("conversations", text.format(**report))
    for name, text in {
        "requests": "{requests:,} in {seconds:,.0f} s; {refused:,} refused (queue or pool full)",
        "hit rate": "{hit_rate:.1%}; one pooled cache would get {pooled_hit_rate:.1%}",
        "busiest worker": "{load_max_over_mean:.2f} times the mean, in tokens computed",
        "first token": "mean {ttft_mean_s:.2f} s, p50 {ttft_p50_s:.2f} s, p99 {ttft_p99_s:.2f} s",
        "throughput": "{requests_per_s:,.2f} requests/s, {output_tokens_per_s:,.0f} tokens/s out",
        "preemptions": "{preemptions:,}",
    }.items():
        table.add_row(name, text.format(**report))
    if loaded := report.get("loaded_tokens"):
        text = "{host:,} from host memory, {disk:,} from disk, {peer:,} from peers"
        table.add_row("tokens loaded", text.format(**loaded))
    return table


def plot(report: Report, outcomes: list[Outcome], file: Path) -> None:
    """Hit rate and time to first token over the run, and each worker's load."""
    from matplotlib.figure import Figure

    served = [x for x in outcomes if x.worker]
    size = -(-len(served) // _PLOT_POINTS)
    windows = [served[at : at + size] for at in range(0, len(served), size)]
    times = [window[-1].arrived for window in windows]
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    figure.suptitle("Simulated: {policy} on {workers} workers".format(**report))
    hits, ttft, loads = figure.subplots(1, 3)
    hits.plot(times, [100 * hit_rate(window) for window in windows], label="this cluster")
    hits.axhline(100 * report["pooled_hit_rate"], color="grey", ls="--", label="pooled, overall")
    hits.set(xlabel="seconds", ylabel="hit rate, %", ylim=(0, None))
    for name, pick in (("mean", statistics.fmean), ("worst", max)):
        ttft.plot(times, [pick([x.ttft for x in window]) for window in windows], label=name)
    ttft.set(xlabel="seconds", ylabel="time to first token, s", ylim=(0, None))
    for axes in (hits, ttft):
        axes.legend(frameon=False)
    tokens = [worker["computed_tokens"] for worker in report["by_worker"]]
    loads.bar(range(len(tokens)), [each / statistics.fmean(tokens) for each in tokens])
    loads.set(xlabel="worker", ylabel="tokens computed, over the mean")
    figure.savefig(file, dpi=100)
