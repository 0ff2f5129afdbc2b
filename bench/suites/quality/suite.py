"""`volery bench quality`: a lossy model's next-token distributions against the exact model's.

As in llama.cpp's perplexity tool, the text is cut into windows, and each one's second half counts.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from volery.bench.harness.machine import describe_machine
from volery.protos.api.errors import SetupError
from volery.workers.engine.engine import Engine
from volery.workers.kv.sequence import Sequence
from volery.workers.models.loader import Model, load_model
from volery.workers.options import EngineOptions

Report = dict[str, Any]
Variant = tuple[str, dict[str, Any]]  # a model's name, and its settings

_WINDOW = 512
_MOST_CHARACTERS_A_TOKEN = 32  # on average


def run(
    name: str, variants: Mapping[str, Variant], text: str, windows: int, scale: float
) -> Report:
    model, exact = _load((name, {}))
    size = min(max(round(_WINDOW * scale), 4), model.decoder.max_context - 1)
    start = text[: windows * size * _MOST_CHARACTERS_A_TOKEN]
    ids = model.tokenizers.marked.encode(start, add_special_tokens=False).ids
    if len(ids) < size:
        raise SetupError(f"--text has {len(ids)} tokens, and a window takes {size}")
    opening = model.tokenizers.marked.encode("").ids[:1]
    cuts = [[*opening, *ids[at : at + size]][:size] for at in range(0, len(ids) - size + 1, size)]
    states = [(window, _states(exact, window)) for window in cuts[:windows]]

    def row(label: str, variant: Variant | None) -> Report:
        print(f"{label} ...", file=sys.stderr)
        other, engine = _load(variant) if variant else (model, None)
        if other.config.vocab_size != model.config.vocab_size:
            raise SetupError(f"{label} has another vocabulary than {name}")
        measures = []
        for window, hidden in states:
            expected = _logprobs(model, hidden)
            actual = _logprobs(other, _states(engine, window)) if engine else expected
            measures.append(_measure(expected, actual, window[size // 2 + 1 :]))
        surprise, divergence, same = torch.cat(measures, 1).double().mean(1).tolist()
        return {
            "setting": label,
            "perplexity": math.exp(surprise),
            "kl_divergence": divergence,
            "same_top_token": same,
            "weight_bytes": other.decoder.weight_bytes,
        }

    kernels = model.decoder.kernels
    if kernels.device.type == "cuda":  # where the cache has 16 bits as it is
        variants = {label: x for label, x in variants.items() if x[1].get("kv_dtype") != "float16"}
    return {
        "model": name,
        "machine": describe_machine(kernels.device),
        "tokens": sum(len(hidden) for _, hidden in states),
        "rows": [row("exact", None), *(row(*x) for x in variants.items())],
    }


def _load(variant: Variant) -> tuple[Model, Engine]:
    options = EngineOptions(kv_tokens=8 * _WINDOW, max_running=1, **variant[1])
    model = load_model(variant[0], options)
    return model, Engine(model.decoder, model.vocabulary, options)


@torch.inference_mode()
def _states(engine: Engine, window: list[int]) -> Tensor:
    """The hidden states that foretell the window's second half."""
    sequence, parts = Sequence(window, 1, score_prompt=True), []
    engine.scheduler.add(sequence)
    while sequence.num_computed < len(window):
        parts.append(engine.runner.run(engine.scheduler.schedule()).clone())
    engine.scheduler.remove(sequence)
    return torch.cat(parts)[len(window) // 2 : len(window) - 1]


@torch.inference_mode()
def _logprobs(model: Model, hidden: Tensor) -> Tensor:
    return model.decoder.logits(hidden).log_softmax(1)


def _measure(expected: Tensor, actual: Tensor, following: list[int]) -> Tensor:
    """[3, tokens]: each one's surprise, divergence, and whether the best token is the same."""
    surprise = -actual[range(len(following)), following]
    divergence = (expected.exp() * (expected - actual)).sum(1)
    return torch.stack([surprise, divergence, expected.argmax(1) == actual.argmax(1)])


def as_table(report: Report) -> Table:
    headers = "setting", "perplexity", "KL divergence", "same top token", "weights, MB"
    table = Table(*headers, box=None, caption=f"Over {report['tokens']:,} tokens.")
    for x in report["rows"]:
        table.add_row(
            *(Text(x["setting"]), f"{x['perplexity']:.3f}", f"{x['kl_divergence']:.5f}"),
            *(f"{x['same_top_token']:.2%}", f"{x['weight_bytes'] / 1e6:,.0f}"),
        )
    return table
