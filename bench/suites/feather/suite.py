"""`volery bench feather`: ways of forming batches, on the bare engine."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rich.table import Table

from volery.bench.harness.machine import describe_machine
from volery.bench.suites.feather.scheduling import step_costs, tree_costs
from volery.bench.suites.feather.stepping import Way, step_race
from volery.bench.workloads.few_shot import few_shot
from volery.bench.workloads.synthetic import FEATHER, Draws, Generation, Groups, grouped
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions

Report = dict[str, Any]

DEFAULT = Way(EngineOptions().batching)
_POLICIES = ("bandit", "q-learning", "rule", "longest-prefix", "fcfs")
WAYS = list(
    dict.fromkeys([DEFAULT, *map(Way, _POLICIES), Way(DEFAULT.policy, False), Way("fcfs", False)])
)

_SWEEP = [
    Groups(groups, 32 // groups, n, 16, 16, 3 * n + 512) for n in (128, 512) for groups in (2, 4, 8)
]


def run_benchmark(model: Model, parts: Collection[str], gsm8k: Path | None, scale: float) -> Report:
    """`scale` shrinks every length, for a quick look; only a scale of 1 gives the stated work."""
    races = {name: shape for name, shape in FEATHER.items() if name in parts}
    questions = few_shot(gsm8k, model.tokenizer, 4, 8, 4, 32) if gsm8k else None
    race_on(model, "warming up", Groups(2, 2, 256, 16, 2, 1024), [DEFAULT], scale)
    results = {name: race_on(model, name, shape, WAYS, scale) for name, shape in races.items()}
    if questions:
        pool = 3 * max(map(len, questions.prompts))  # the four prefixes do not fit with their work
        results["gsm8k"] = _race(model, "gsm8k", questions, pool, WAYS)
    report = {
        "scale": scale,
        "machine": describe_machine(model.decoder.kernels.device),
        "workloads": results,
    }
    if "sweep" in parts:
        ways = [DEFAULT, Way("longest-prefix"), Way("fcfs")]
        report["sweep"] = [
            shape._asdict() | {"rows": race_on(model, f"sweep, {shape}", shape, ways, scale)}
            for shape in _SWEEP
        ]
    if "scheduler" in parts:
        report["scheduler"] = {"tree": tree_costs(scale), "step": step_costs(model, scale)}
    return report


def race_on(model: Model, title: str, shape: Groups, ways: list[Way], scale: float) -> list[Report]:
    work = grouped(Draws(model.decoder.config.vocab_size, title, scale), shape)
    return _race(model, title, work, shape.pool and round(shape.pool * scale), ways)


def _race(
    model: Model, title: str, work: Generation, pool: int | None, ways: list[Way]
) -> list[Report]:
    longest = max(map(len, work.prompts)) + max(work.output_lengths) + EngineOptions().block_size
    options = EngineOptions(kv_tokens=pool and max(pool, longest))
    return step_race(title, model, ways, options, work)


def as_table(report: Report) -> Table:
    headers = "tokens/s", "of best", "TTFT p50", "p99", "hits", "scheduler", "same"
    table = Table(
        "workload", "contender", *headers, box=None, caption_justify="left", pad_edge=False
    )
    sweep = {f"{x['groups']} x {x['shared']}": x["rows"] for x in report.get("sweep", ())}
    for name, rows in (report["workloads"] | sweep).items():
        best = max(row["tokens_per_s"] for row in rows)
        for row in rows:
            table.add_row(
                *(name * (row is rows[0]), row["contender"], f"{row['tokens_per_s']:,.1f}"),
                f"{row['tokens_per_s'] / best:.2f}",
                *(f"{row[key]:.1f} s" for key in ("ttft_p50_s", "ttft_p99_s")),
                *(f"{row['hit_rate']:.0%}", f"{row['scheduler_share']:.2%}"),
                f"{row['agreement']:.0%}",
            )
    if costs := report.get("scheduler"):
        table.caption = (
            "The tree takes {many_us:.1f} us a request with {many:,} waiting, and {few_us:.1f} us "
            "with {few:,}; matching afresh takes {afresh_us:,.0f} us.\n".format(**costs["tree"])
            + "A scheduling step with {running} running takes {ms:.2f} ms, {share:.2%} of the "
            "step.".format(**costs["step"])
        )
    return table


def plot(report: Report, file: Path) -> None:
    """Throughput on each workload, and the default's lead over FCFS across the sweep."""
    from matplotlib.figure import Figure

    workloads, sweep = report["workloads"], report.get("sweep", ())
    figure = Figure(figsize=(12, 4), layout="constrained")
    bars, lines = figure.subplots(1, 2, width_ratios=(5, 2)) if sweep else (figure.subplots(), None)
    for i, way in enumerate(WAYS if workloads else ()):
        places = [
            at + (i - (len(WAYS) - 1) / 2) / (len(WAYS) + 1.5) for at in range(len(workloads))
        ]
        rates = [[row["tokens_per_s"] for row in rows] for rows in workloads.values()]
        shares = [each[i] / max(each) for each in rates]
        bars.bar(places, shares, 1 / (len(WAYS) + 1.5), label=str(way))
    bars.set_xticks(range(len(workloads)), list(workloads))
    bars.set(ylabel="throughput, as a share of the best", title=report["machine"]["device"])
    if workloads:
        figure.legend(loc="outside lower center", ncols=len(WAYS), frameon=False)
    if lines:
        for shared in sorted({point["shared"] for point in sweep}):
            points = [point for point in sweep if point["shared"] == shared]
            leads = [x["rows"][0]["tokens_per_s"] / x["rows"][-1]["tokens_per_s"] for x in points]
            lines.plot([x["groups"] for x in points], leads, "o-")
            lines.annotate(f"{shared} shared", (points[-1]["groups"], leads[-1]), (-4, 6),
                           textcoords="offset points", ha="right")  # fmt: skip
        lines.set(
            xlabel="groups", ylabel=f"{DEFAULT} over fcfs", title="a pool for about 3 prefixes"
        )
        lines.set_ylim(0, 1.15 * lines.get_ylim()[1])
    figure.savefig(file, dpi=100)
