"""The parts of `volery bench gpu` for experts, windows and recurrent layers."""

from dataclasses import asdict, replace

import torch

from volery.bench.harness.machine import best_seconds
from volery.bench.suites.gpu.generation import Report, device_of, throughput_of
from volery.bench.workloads.models import (
    GEMMA3_1B,
    GEMMA4_LAYERS,
    GPT_OSS_LAYERS,
    QWEN3_5_0_8B,
    QWEN3_MOE_LAYERS,
    TINY,
    random_model,
)
from volery.bench.workloads.synthetic import GREEDY
from volery.kernels.checks import cases_of, check_kernels
from volery.kernels.interface import DeltaSizes, PagedBatch
from volery.workers.models.config import parse_config
from volery.workers.models.layers.attention import Recurrence
from volery.workers.models.layers.experts import MATRICES, weights_in

_OWN_KERNELS = "experts", "delta_net", "attention", "rope_store", "gelu"
_TINY_HYBRID = TINY | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_TINY_EXPERTS = TINY | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


def family_kernels(tiny: bool) -> Report:
    """The kernels that a Llama does not run, or runs otherwise, against the reference."""
    from volery.kernels.gpu.kernels import TritonKernels

    kernels, rows = TritonKernels(device_of(tiny), torch.float16 if tiny else torch.bfloat16), []
    models = QWEN3_5_0_8B, QWEN3_MOE_LAYERS, GPT_OSS_LAYERS, GEMMA4_LAYERS
    for model in [_TINY_HYBRID] if tiny else models:
        for shape in parse_config(dict(model)).kernel_shapes(16)[: 1 if tiny else None]:
            shape = replace(shape, delta=DeltaSizes(1, 1, 8, 8, 4)) if tiny else shape
            cases = {name: x for name, x in cases_of(shape).items() if name in _OWN_KERNELS}
            rows += [
                {"model": model["model_type"], **asdict(x)}
                for x in check_kernels(kernels, shape, cases)
            ]
    return {"ok": not any(row["problem"] for row in rows), "checks": rows}


def experts(tiny: bool) -> Report:
    """One layer's experts: a decode step is bound by memory, and a full step by arithmetic."""
    shape = _TINY_EXPERTS if tiny else QWEN3_MOE_LAYERS
    decoder = random_model(shape, device_of(tiny)).decoder
    k, layer, e = decoder.kernels, decoder.layers[0], decoder.config.layer.experts
    assert e
    weights = weights_in(layer.plain)

    def seconds(tokens: int) -> float:
        x, scores = (
            torch.randn(tokens, n, device=k.device, dtype=k.dtype)
            for n in (layer.spec.hidden, e.count)
        )
        return best_seconds(lambda: k.experts(x, scores, weights, e.routing), k.device)

    flops = 6 * e.routing.top_k * e.width * layer.spec.hidden
    return {
        "decode_bytes_per_s": sum(layer.plain[name].nbytes for name in MATRICES) / seconds(256),
        "prefill_flops": 8192 * flops / seconds(8192),
    }


def delta_net(tiny: bool) -> Report:
    """One Gated DeltaNet layer between its products. Decoding reads and writes each state."""
    shape = _TINY_HYBRID if tiny else QWEN3_5_0_8B | {"num_hidden_layers": 4}
    decoder = random_model(shape, device_of(tiny)).decoder
    k, layer, sizes = decoder.kernels, decoder.layers[0], decoder.layers[0].spec.delta
    assert sizes
    states = torch.zeros(256, sizes.state_floats, device=k.device)

    def seconds(sequences: int, tokens: int) -> float:
        batch = PagedBatch.of(
            k.device,
            **dict.fromkeys(["positions", "slots", "table_starts", "block_table"], ()),
            query_starts=range(0, sequences * tokens + 1, tokens),
            kv_lens=[tokens + 1] * sequences,
            state_slots=range(sequences),
        )
        mixed = torch.randn(sequences * tokens, sizes.input_width, device=k.device, dtype=k.dtype)
        gates = mixed[:, : 2 * sizes.value_heads].clone()
        return best_seconds(
            lambda: Recurrence(states, batch)(k, layer.spec, mixed, gates, layer.plain), k.device
        )

    return {
        "decode_bytes_per_s": 2 * states.nbytes / seconds(256, 1),
        "prefill_tokens_per_s": {f"{n} prompts": 8192 / seconds(n, 8192 // n) for n in (1, 8)},
    }


def hybrid(tiny: bool) -> Report:
    return throughput_of(QWEN3_5_0_8B, GREEDY, tiny, _TINY_HYBRID)


def windowed(tiny: bool) -> Report:
    return throughput_of(
        GEMMA3_1B, GREEDY, tiny, TINY | {"model_type": "mistral", "sliding_window": 16}
    )
