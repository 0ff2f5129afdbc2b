"""The parts of `volery bench gpu` for encoders and `nearest`. generation.py has the conventions."""

import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from volery.bench.harness.machine import best_seconds
from volery.bench.suites.gpu.generation import Report, device_of
from volery.bench.workloads.models import MINI_LM, MODERN_BERT, random_encoder
from volery.kernels.checks import check_kernels
from volery.protos.pipeline.spec import parse_pipeline
from volery.workers.devices import relative_error
from volery.workers.models.cache import ModelCache
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions
from volery.workers.pipelines.pipeline import Pipeline

_TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOLERANCE = 0.02  # of bfloat16, by norm


def _load(model: Model | None, tiny: bool, folder: Path = Path(), **keys: Any) -> Pipeline:
    spec = parse_pipeline({"name": "bench", **keys}, folder / "bench.yaml")
    options = EngineOptions(device="cpu" if tiny else "cuda")
    return Pipeline(spec, ModelCache("model", options, {"model": model} if model else None))


def _embedder(model: Model, tiny: bool, count: int, names: str = "a") -> Pipeline:
    """It has an embed node for each of the names."""
    texts = {"kind": "template", "text": "{texts}", "max_tokens": 256}
    nodes = {"prompts": texts} | {name: {"kind": "embed", "prompt": "prompts"} for name in names}
    inputs = {"texts": {"type": "texts", "max_items": count}}
    pipeline = _load(model, tiny, inputs=inputs, nodes=nodes, outputs={x: x for x in names})
    pipeline.forms.finish_chores()
    return pipeline


def _texts(count: int, longest: int) -> list[list[int]]:
    draws = random.Random(0)
    return [
        draws.choices(range(5, 500), k=draws.randint(longest // 4, longest)) for _ in range(count)
    ]


def _encoder(shape: dict[str, Any], tiny: bool) -> Report:
    """Its kernels and vectors are checked. Then it embeds texts of the lengths of paragraphs."""
    peer, model = random_encoder(shape | _TINY if tiny else shape, device := device_of(tiny))
    kernels, texts = model.network.kernels, _texts(*((4, 20) if tiny else (240, 256)))
    problems = [
        x.kernel for x in check_kernels(kernels, model.config.kernel_shapes(16)[0]) if x.problem
    ]
    pipeline = _embedder(model, tiny, len(texts))
    with torch.no_grad():
        means = [peer(torch.tensor([x], device=device))[0][0].mean(0) for x in texts[:8]]
    ours = torch.tensor(pipeline.run(texts=texts)["a"][:8])
    error = relative_error(ours, torch.nn.functional.normalize(torch.stack(means)).cpu())
    seconds = _seconds(partial(pipeline.run, texts=texts))
    return {
        "ok": error < _TOLERANCE and not problems and "torch" not in kernels.name,
        "kernels": kernels.name,
        "relative_error": error,
        "tokens_per_s": sum(map(len, texts)) / seconds,
        "one_query_ms": 1e3 * _seconds(partial(pipeline.run, texts=_texts(1, 16))),
    }


bert = partial(_encoder, MINI_LM)
modern_bert = partial(_encoder, MODERN_BERT)


def streams(tiny: bool) -> Report:
    """Four small encoders that read nothing of each other, side by side and in turn."""
    _, model = random_encoder(MINI_LM | _TINY if tiny else MINI_LM, device_of(tiny))
    pipeline = _embedder(model, tiny, 4, "abcd")
    run = partial(pipeline.run, texts=_texts(4, 32))
    report = {"ok": tiny or bool(pipeline.forms.streams), "side_by_side_ms": 1e3 * _seconds(run)}
    for runner in pipeline.forms.runners:
        runner.use_streams(None, {})
    return report | {"in_turn_ms": 1e3 * _seconds(run)}


def nearest(tiny: bool) -> Report:
    """The best 100 of the half of a million vectors that pass a filter, against numpy's."""
    count = 1000 if tiny else 1_000_000
    vectors = np.random.default_rng(0).standard_normal((count, 128), np.float32)
    with tempfile.TemporaryDirectory() as name:
        np.save((folder := Path(name)) / "vectors.npy", vectors)
        (folder / "items.csv").write_text(
            "item,odd\n" + "".join(f"{i},{i % 2}\n" for i in range(count))
        )
        fields = {"odd": "number", "vector": {"type": "vector", "file": "vectors.npy"}}
        node = {"kind": "nearest", "catalogue": "c", "vector": "query", "field": "vector", "k": 100}
        pipeline = _load(
            *(None, tiny, folder),
            inputs={"query": "vector"},
            catalogues={"c": {"file": "items.csv", "fields": fields}},
            nodes={"found": node | {"metric": "dot", "where": "odd"}},
            outputs={"scores": "found.scores"},
        )
    run = partial(pipeline.run, query=vectors[0].tolist())
    expected = np.sort(vectors[1::2] @ vectors[0])[::-1][:100]
    return {"ok": np.allclose(run()["scores"], expected, atol=1e-3), "ms": 1e3 * _seconds(run)}


def _seconds(run: Callable[[], object]) -> float:
    """A pipeline's run waits for its device, so the host's clock will do."""
    return best_seconds(run, torch.device("cpu"), tries=9)
