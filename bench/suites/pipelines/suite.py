"""`volery bench pipelines`: ranking and beam search beside transformers, and under load."""

import random
import sys
import time
from collections.abc import Collection
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from rich.table import Table

from volery.bench.baselines import on_transformers
from volery.bench.baselines.floors import useful_flops
from volery.bench.harness import on_pipelines
from volery.bench.harness.machine import describe_machine, measure_ceilings
from volery.bench.harness.on_pipelines import Bounded, items
from volery.bench.harness.race import Contenders, race
from volery.bench.harness.rates import Limits, Trial, highest_rate
from volery.bench.workloads.synthetic import Draws, Ranking, beam, rank, service
from volery.workers.models.cache import ModelCache
from volery.workers.models.config import ModelConfig
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions
from volery.workers.pipelines.pipeline import Pipeline

Report = dict[str, Any]

_MEMORY_REQUESTS = 1000


class PipelineBench:
    """`scale` shrinks every length, for a quick look; only a scale of 1 gives the stated work."""

    def __init__(
        self, model: Model, scale: float = 1, precision: str = "full", builds: bool = True
    ) -> None:
        """Unless it `builds`, a pipeline whose graphs are not in the cache stays eager."""
        self._model, self._kernels, self._config = (
            model,
            model.decoder.kernels,
            model.decoder.config,
        )
        self._scale, self._precision, self._builds = scale, precision, builds

    @cached_property
    def flops(self) -> float:
        return measure_ceilings(self._kernels, min(1, 4 * self._scale))["flops"]

    def run(self, parts: Collection[str], peer: Any, rounds: int, limits: Limits) -> Report:
        """`peer` makes the model for transformers."""
        machine = describe_machine(self._kernels.device)
        report = {"scale": self._scale, "machine": machine | {"flops": self.flops}}
        if "memory" in parts:  # first, while the process holds nothing else
            report["memory"] = self.memory()
        for make in (rank, beam):
            if make.__name__ in parts:
                report[make.__name__] = self.beside_transformers(make, peer(), rounds)
        if "service" in parts:
            report["service"] = self.service(limits)
        return report

    def beside_transformers(self, make: Any, peer: Any, rounds: int) -> Report:
        work = make(self.draws(0))
        self.load(work)
        start = time.perf_counter()
        compiled = self.load(work)
        warm_load_seconds = time.perf_counter() - start
        eager = self.eager(work)

        def entrants(seed: int) -> Contenders:
            work = make(self.draws(seed))
            ours = {"volery": compiled, "volery, eager": eager}
            runs = {name: partial(on_pipelines.run, x, work) for name, x in ours.items()}
            return runs | on_transformers.modes(peer, work)

        print(f"{make.__name__}: warming up", file=sys.stderr)
        for warm_up in entrants(0).values():
            warm_up()
        rows = race(make.__name__, entrants, rounds)
        flops = useful_flops(self._config, work)
        for row in rows:
            row["items_per_s"] = items(work) / row["seconds"]
            row["mfu"] = flops / row["seconds"] / self.flops
        return {"form": compiled.state.form, "warm_load_seconds": warm_load_seconds, "rows": rows}

    def service(self, limits: Limits) -> Report:
        work = service(self.draws(0))
        pipeline = self.load(work)
        trial = partial(on_pipelines.open_loop, pipeline, work)
        report = under_load(trial, limits, work, self._config, self.flops)
        return {"form": pipeline.state.form, "measured": "in the worker, on token ids"} | report

    def memory(self) -> Report:
        """`rank` and `beam` in turn: one in fifty at full size, the rest up to an eighth of it."""
        before = self._memory_in_use()
        works = rank(self.draws(0)), beam(self.draws(0))
        pipelines = [self.load(work) for work in works]
        sizes, marks = random.Random(0), []
        for number in range(_MEMORY_REQUESTS):
            work = works[number % 2]
            inputs = on_pipelines.inputs_of(work)
            if number % 100 > 1:
                inputs = {k: x[: sizes.randint(1, max(1, len(x) // 8))] for k, x in inputs.items()}
            pipelines[number % 2].run(**inputs)
            if number % 100 == 99:
                marks.append(self._memory_in_use() - before)
                print(f"memory: {number + 1} requests, {marks[-1] / 1e6:.0f} MB", file=sys.stderr)
        return {"stated_bytes": sum(x.peak_bytes for x in pipelines), "bytes_each_100": marks}

    def _memory_in_use(self) -> int:
        if self._kernels.device.type == "cuda":
            return torch.cuda.memory_reserved()
        return psutil.Process().memory_info().rss

    def load(self, work: Bounded) -> Pipeline:
        forms = (pipeline := self._plan(work)).forms
        forms.start_build(background=not self._builds)
        forms.stop_build()
        forms.finish_chores()
        return pipeline

    def eager(self, work: Bounded, cuda_graphs: bool = True) -> Pipeline:
        (pipeline := self._plan(work, cuda_graphs)).forms.finish_chores()
        return pipeline

    def _plan(self, work: Bounded, cuda_graphs: bool = True) -> Pipeline:
        on_gpu = self._kernels.device.type == "cuda"
        options = EngineOptions(device="cuda" if on_gpu else "cpu", cuda_graphs=cuda_graphs)
        with TemporaryDirectory() as folder:
            spec = on_pipelines.pipeline_spec(work, self._precision, Path(folder))
            return Pipeline(spec, ModelCache("bench", options, {"bench": self._model}))

    def draws(self, seed: int) -> Draws:
        return Draws(self._config.vocab_size, seed, self._scale)


def under_load(
    trial: Trial, limits: Limits, work: Ranking, config: ModelConfig, ceiling: float
) -> Report:
    print("service: looking for the highest rate", file=sys.stderr)
    report, flops = highest_rate(trial, limits), useful_flops(config, work)
    for row in report["trials"]:
        row["items_per_s"] = items(work) * row["requests_per_s"]
        row["mfu"] = flops * row["requests_per_s"] / ceiling
    return report | {"alone_mfu": flops / (report["alone_ms"] / 1e3) / ceiling}


def as_table(report: Report) -> Table:
    notes = [f"MFU is of the measured {report['machine']['flops'] / 1e9:,.0f} GFLOP/s."]
    table = Table("workload", "contender", "ms", "items/s", "MFU", "lead", "same", box=None)
    for name in (name for name in ("rank", "beam") if name in report):
        part = report[name]
        notes.append(
            f"{name} is {part['form']}; a warm load takes {part['warm_load_seconds']:.2f} s."
        )
        for row in part["rows"]:
            first = row is part["rows"][0]
            against = ("", "") if first else (f"{row['ratio']:.2f}x", f"{row['agreement']:.0%}")
            speed = (
                f"{row['seconds'] * 1e3:,.1f}",
                f"{row['items_per_s']:,.1f}",
                f"{row['mfu']:.0%}",
            )
            table.add_row(name * first, row["contender"], *speed, *against)
    if part := report.get("service"):
        table.add_row(
            "service", "one request", f"{part['alone_ms']:,.1f}", "", f"{part['alone_mfu']:.0%}"
        )
        if row := part["best"]:
            label = f"{row['requests_per_s']:.2f}/s, p99 {row['p99_ms']:,.0f} ms"
            speed = f"{row['mean_ms']:,.1f}", f"{row['items_per_s']:,.1f}", f"{row['mfu']:.0%}"
            table.add_row("", label, *speed)
        limits = "a mean under {mean_ms:g} ms and p99 under {p99_ms:g} ms".format(**part["limits"])
        outcome = "That is the highest rate with" if row else "No rate has"
        notes.append(f"service is measured {part['measured']}. {outcome} {limits}.")
    if part := report.get("memory"):
        first, *_, last = (size / 1e6 for size in part["bytes_each_100"])
        notes.append(
            f"Memory: {part['stated_bytes'] / 1e6:.0f} MB stated at load; {first:.0f} MB after 100 "
            f"requests, {last:.0f} MB after {_MEMORY_REQUESTS:,}."
        )
    table.caption, table.caption_justify = "\n".join(notes), "left"
    return table
