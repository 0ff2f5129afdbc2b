"""`volery bench compare`: a cluster beside the bare engine, transformers and other engines."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.table import Table
from rich.text import Text

from volery.bench.baselines import on_transformers
from volery.bench.baselines.floors import floor_seconds, useful_flops
from volery.bench.baselines.on_library import Library
from volery.bench.baselines.on_server import Server
from volery.bench.harness import on_cluster, on_engine, on_pipelines
from volery.bench.harness.machine import describe_machine, measure_ceilings
from volery.bench.harness.race import Contenders, race
from volery.bench.suites.pipelines.suite import PipelineBench
from volery.bench.workloads.synthetic import WORKLOADS, Draws, Generation, Workload
from volery.client import AsyncClient
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.engine import Engine
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions

Report = dict[str, Any]
Runner = Callable[[Any], list[list[int]]]  # of a workload
Peer = Server | Library

BARE = "volery, no cluster"
_SCALING = {
    "requests": [(16, 64), (160, 64)],
    "context": [(1, 512), (1, 5120)],
}  # and prompt tokens


class Comparison:
    """`scale` shrinks every length, for a quick look; only a scale of 1 gives the stated work."""

    def __init__(
        self, model: Model, options: EngineOptions, transformers_model: Any, scale: float
    ) -> None:
        """With None for `transformers_model`, transformers is left out."""
        self._model, self._transformers_model, self._scale = model, transformers_model, scale
        self._engine = Engine(model.decoder, model.vocabulary, options)

    def work(self, name: str, seed: object, shrink: float = 1) -> Workload:
        vocab = self._model.decoder.config.vocab_size
        return WORKLOADS[name](Draws(vocab, f"{name} {seed}", self._scale * shrink))

    def drift(self) -> Report:
        """What the engine's KV type does to the logprobs of text that the model wrote itself."""
        exact = Engine(
            self._model.decoder,
            self._model.vocabulary,
            replace(self._engine.options, kv_dtype="auto"),
        )
        length = max(round(256 * self._scale), 4)
        written = exact.generate(
            [[1]], SamplingParams(n=8, seed=0, max_tokens=length, ignore_eos=True)
        )
        texts, params = (
            [x.token_ids for x in written],
            SamplingParams(max_tokens=1, prompt_logprobs=1),
        )
        ours, theirs = (
            [
                entry
                for output in engine.generate(texts, params)
                for entry in output.prompt_logprobs[1:]
            ]
            for engine in (self._engine, exact)
        )
        pairs = list(zip(ours, theirs, strict=True))
        errors = [abs((a.logprob or 0) - (b.logprob or 0)) for a, b in pairs]
        same = [a.top[0].token_id == b.top[0].token_id for a, b in pairs]
        return {
            "tokens": len(pairs),
            "mean": fmean(errors),
            "most": max(errors),
            "same": fmean(same),
        }

    def scaling(self, cluster: Runner, rounds: int, seed: int) -> list[Report]:
        """How the cluster's time grows with ten times the requests, and ten times the context."""
        config = self._model.decoder.config

        def works(what: str, number: int) -> dict[str, Generation]:
            d = Draws(config.vocab_size, f"{what} {seed} {number}", self._scale)
            return {
                f"{count} of {length}": Generation(
                    [d.ids(length) for _ in range(count)], [d.size(16)] * count
                )
                for count, length in _SCALING[what]
            }

        def entrants(what: str, number: int) -> Contenders:
            def first_answer(work: Workload) -> list[list[int]]:  # a race compares as many of each
                return cluster(work)[:1]

            return {name: partial(first_answer, x) for name, x in works(what, number).items()}

        rows = []
        for what in _SCALING:
            small, large = (useful_flops(config, work) for work in works(what, 0).values())
            ratio = race(what, partial(entrants, what), rounds)[1]["ratio"]
            rows.append({"of": what, "time": ratio, "arithmetic": large / small})
        return rows

    def run(
        self, address: str, peers: Sequence[Peer], names: Sequence[str], rounds: int, seed: int
    ) -> Report:
        """A server that has seen this `seed` before may still have its prompts cached."""
        decoder, client = self._model.decoder, AsyncClient(address)
        format = self._engine.options.quantization
        measure = partial(measure_ceilings, decoder.kernels, min(1, 4 * self._scale), format)
        report: Report = {"scale": self._scale}
        results, ceilings = {}, [measure()]
        with asyncio.Runner() as events:

            def cluster(work: Workload) -> list[list[int]]:
                return events.run(on_cluster.run(client, work))

            for name in (name for name in names if name in WORKLOADS):
                entrants = partial(self._entrants, cluster, self._bare(name), peers, name, seed)
                print(f"{name}: warming up", file=sys.stderr)
                generates = isinstance(self.work(name, 0), Generation)
                for warm_up in entrants(0, 1 / 16 if generates else 1).values():
                    warm_up()
                results[name] = race(name, entrants, rounds)
                ceilings.append(measure())
            if "scaling" in names:
                report["scaling"] = self.scaling(cluster, rounds, seed)
            events.run(client.close())
        if self._engine.options.kv_dtype != "auto":
            report["drift"] = self.drift()
        best = {key: max(x[key] for x in ceilings) for key in ceilings[0]}
        report["machine"] = describe_machine(decoder.kernels.device) | best
        report["workloads"] = {
            name: {"floor_seconds": floor_seconds(decoder, self.work(name, 0), best), "rows": rows}
            for name, rows in results.items()
        }
        return report

    def _bare(self, name: str) -> Runner:
        if isinstance(work := self.work(name, 0), Generation):
            return partial(on_engine.run, self._engine)
        return partial(on_pipelines.run, PipelineBench(self._model).load(work))

    def _entrants(
        self,
        cluster: Runner,
        bare: Runner,
        peers: Sequence[Peer],
        name: str,
        seed: int,
        number: int,
        shrink: float = 1,
    ) -> Contenders:
        work = self.work(name, (seed, number), shrink)
        runs: dict[str, Any] = {"volery": partial(cluster, work), BARE: partial(bare, work)}
        for peer in peers:
            runs |= peer.modes(work)
        if self._transformers_model:
            runs |= on_transformers.modes(self._transformers_model, work)
        return {name: partial(self._as_text, run) for name, run in runs.items()}

    def _as_text(self, run: Callable[[], list[Any]]) -> list[str]:
        """The one form in which every peer's answers can be compared."""
        decode = self._model.tokenizers.marked.decode
        return [x if isinstance(x, str) else decode(x, skip_special_tokens=False) for x in run()]


def as_table(report: Report) -> Table:
    headers = "seconds", "spread", "of floor", "Volery's lead", "same"
    table = Table("workload", "contender", *headers, box=None, caption_justify="left")
    for name, part in report["workloads"].items():
        for row in part["rows"]:
            first = row is part["rows"][0]
            table.add_row(
                *(name * first, Text(row["contender"]), f"{row['seconds']:.2f}"),
                f"{min(row['rounds']):.2f}-{max(row['rounds']):.2f}",
                f"{row['seconds'] / part['floor_seconds']:.1f}x",
                *(("", "") if first else (f"{row['ratio']:.2f}x", f"{row['agreement']:.0%}")),
            )
    machine = report["machine"]
    table.caption = (
        f"Medians. The floor is from the measured {machine['flops'] / 1e9:,.0f} GFLOP/s and "
        f"{machine['bytes_per_s'] / 1e9:,.0f} GB/s."
    )
    for row in report.get("scaling", ()):
        text = (
            "Ten times the {of} takes {time:.1f}x the time, for {arithmetic:.1f}x the arithmetic."
        )
        table.caption += "\n" + text.format(**row)
    if drift := report.get("drift"):
        table.caption += (
            "\nOver {tokens:,} tokens, the KV type moves a logprob by {mean:.1e} on average and "
            "{most:.1e} at most, and keeps the best token in {same:.2%}.".format(**drift)
        )
    return table


def plot(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure

    parts = report["workloads"]
    heights = [len(part["rows"]) + 1 for part in parts.values()]
    figure = Figure(figsize=(9, 0.3 * sum(heights) + 0.9), layout="constrained")
    panels = figure.subplots(len(parts), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, part) in zip(panels, parts.items(), strict=True):
        rows = part["rows"][::-1]
        spread = [[abs(end(x["rounds"]) - x["seconds"]) for x in rows] for end in (min, max)]
        colours = ["tab:blue" if x["contender"] in ("volery", BARE) else "silver" for x in rows]
        labels = [x["contender"].replace("$", r"\$") for x in rows]
        panel.barh(labels, [x["seconds"] for x in rows], xerr=spread, color=colours)
        panel.axvline(part["floor_seconds"], color="tab:red", linestyle=":")
        panel.set_ylabel(name, fontweight="bold")
    figure.align_ylabels()
    figure.supxlabel("seconds: median and range; the dotted line is the machine's floor", size=10)
    figure.savefig(file, dpi=90)
