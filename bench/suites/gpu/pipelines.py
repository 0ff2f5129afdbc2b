"""The parts of `volery bench gpu` that run pipelines. generation.py has the conventions."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from volery.bench.harness import on_pipelines
from volery.bench.harness.on_pipelines import Bounded
from volery.bench.harness.race import Contenders, race
from volery.bench.harness.rates import Limits
from volery.bench.suites.gpu.generation import Report, device_of, peer_of, scale_of, shape
from volery.bench.suites.pipelines.suite import PipelineBench
from volery.bench.workloads import synthetic
from volery.bench.workloads.models import QWEN3_0_6B, QWEN3_1_7B, model_of, random_model
from volery.bench.workloads.synthetic import LABELS, Draws
from volery.workers.pipelines.pipeline import Pipeline

Make = Callable[[Draws], Bounded]

# How many times the error of transformers in 16 bits is allowed. FP8 has four bits fewer.
_ALLOWED = {"full": 2, "fp8": 32, "fp8-all": 32}


def _bench(tiny: bool, precision: str = "full", full: dict[str, Any] = QWEN3_0_6B) -> PipelineBench:
    model = random_model(shape(tiny, full), device_of(tiny))
    return PipelineBench(model, scale_of(tiny), precision, builds=False)


def replayed(tiny: bool) -> Report:
    """The eager form with CUDA graphs against the same with none. It waits for no build."""
    bench = _bench(tiny)

    def compare(make: Make) -> Report:
        work = make(bench.draws(0))
        forms = {"replayed": bench.eager(work), "plain": bench.eager(work, cuda_graphs=False)}

        def entrants(seed: int) -> Contenders:
            work = make(bench.draws(seed))
            return {name: partial(on_pipelines.run, x, work) for name, x in forms.items()}

        for warm_up in entrants(0).values():
            warm_up()
        rows = race(make.__name__, entrants, rounds=9)
        return {"cuda_graphs": _num_graphs(forms["replayed"]), "rows": rows}

    report = {make.__name__: compare(make) for make in (synthetic.service, synthetic.beam)}
    return {"ok": tiny or all(x["cuda_graphs"] for x in report.values())} | report


def pipeline_accuracy(tiny: bool) -> Report:
    """Ranking's probabilities and the beams' scores, against transformers in float32."""
    peer = peer_of(tiny)
    model, draws = model_of(peer, shape(tiny)), Draws(peer.config.vocab_size, 0, scale_of(tiny))
    ranking, search = synthetic.service(draws), synthetic.beam(draws)

    def ours(precision: str, work: Bounded, **outputs: str) -> dict[str, Any]:
        pipeline = PipelineBench(model, precision=precision).eager(work)
        pipeline.spec = replace(pipeline.spec, outputs=outputs)
        return pipeline.run(**on_pipelines.inputs_of(work))

    @torch.no_grad()
    def theirs(beams: list[list[int]]) -> dict[str, torch.Tensor]:
        prompts = torch.tensor([ranking.prefix + x for x in ranking.candidates], device=peer.device)
        labels = peer(prompts, logits_to_keep=1).logits[:, -1, list(LABELS)].float()
        ids = torch.tensor([search.prompt + x for x in beams], device=peer.device)
        table = peer(ids[:, :-1], logits_to_keep=search.steps).logits.float().log_softmax(-1)
        scores = table.gather(2, ids[:, -search.steps :, None]).mean((1, 2))
        return {"ranking": labels.softmax(1).cpu(), "beams": scores.cpu()}

    found = {
        precision: ours(precision, ranking, ranking="model.all")
        | ours(precision, search, beams="model.scores", ids="model.token_ids")
        for precision in _ALLOWED
    }
    rounded = {precision: theirs(x["ids"]) for precision, x in found.items()}
    peer.float()
    rows: list[dict[str, Any]] = [
        {
            "precision": precision,
            "output": name,
            "error": (torch.tensor(results[name]) - exact).abs().mean().item(),
            "transformers_error": (rounded[precision][name] - exact).abs().mean().item(),
        }
        for precision, results in found.items()
        for name, exact in theirs(results["ids"]).items()
    ]
    ok = all(x["error"] <= _ALLOWED[x["precision"]] * x["transformers_error"] + 1e-4 for x in rows)
    return {"ok": ok, "rows": rows}


def _build(make: Make, precision: str, full: dict[str, Any], tiny: bool) -> Report:
    """Compiles and verifies a pipeline's graphs, for the parts that time it. One graph serves
    every layer, so two layers will do."""
    model = random_model(shape(tiny, full) | {"num_hidden_layers": 2}, device_of(tiny))
    bench = PipelineBench(model, scale_of(tiny), precision)
    state = bench.load(make(bench.draws(0))).state
    return {"ok": state.form == "compiled", "build": state.build._asdict()}


build_service = partial(_build, synthetic.service, "full", QWEN3_0_6B)
build_fp8 = partial(_build, synthetic.service, "fp8", QWEN3_0_6B)
build_fp8_all = partial(_build, synthetic.service, "fp8-all", QWEN3_0_6B)
build_beams = partial(_build, synthetic.beam, "full", QWEN3_0_6B)
build_search_50 = partial(_build, synthetic.search_50, "full", QWEN3_0_6B)
build_search_256 = partial(_build, synthetic.search_256, "full", QWEN3_1_7B)


def _service(precision: str, tiny: bool) -> Report:
    """Ranking's highest rate within 20 ms and 80 ms. The eager form gives figures, but fails."""
    bench = _bench(tiny, precision)
    report = bench.service(Limits(seconds=0.05 if tiny else 1))
    return {"ok": report["form"] == "compiled", "flops": bench.flops} | report


service = partial(_service, "full")
service_fp8 = partial(_service, "fp8")
service_fp8_all = partial(_service, "fp8-all")


def beams(tiny: bool) -> Report:
    """Compiled, beside the eager form and transformers."""
    peer = peer_of(tiny)
    bench = PipelineBench(model_of(peer, shape(tiny)), scale_of(tiny), builds=False)
    report = bench.beside_transformers(synthetic.beam, peer, rounds=3)
    return {"ok": report["form"] == "compiled"} | report


def _search(make: Make, full: dict[str, Any], tiny: bool) -> Report:
    """How long the last of 1, 8 and 64 requests waits, when they arrive together."""
    bench = _bench(tiny, full=full)
    pipeline = bench.load(work := make(bench.draws(0)))

    def seconds(count: int) -> float:
        trials = (on_pipelines.open_loop(pipeline, work, [0.0] * count) for _ in range(5))
        return statistics.median(map(max, trials))

    return {
        "ok": pipeline.state.form == "compiled",
        "form": pipeline.state.form,
        "cuda_graphs": _num_graphs(pipeline),
        "alone_ms": 1e3 * seconds(1),
        "eight_ms": 1e3 * seconds(8),
        "requests_per_s": 64 / seconds(64),
    }


search_50 = partial(_search, synthetic.search_50, QWEN3_0_6B)
search_256 = partial(_search, synthetic.search_256, QWEN3_1_7B)


def _num_graphs(pipeline: Pipeline) -> int:
    return sum(len(runner.replays) for runner in pipeline.forms.runners)
