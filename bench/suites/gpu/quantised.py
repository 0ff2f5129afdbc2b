"""The parts of `volery bench gpu` for quantised weights."""

from dataclasses import asdict, replace
from typing import Any

import torch

from volery.bench.harness.machine import best_seconds
from volery.bench.suites.gpu.generation import device_of
from volery.kernels.checks import KernelShape, cases_of, check_kernels
from volery.kernels.checks.inputs import PUBLISHED_KINDS, random_quantised
from volery.kernels.interface import Routing
from volery.kernels.quantised import Weight, as_tensors

Report = dict[str, Any]


def _kernels(tiny: bool) -> Any:
    from volery.kernels.gpu.kernels import TritonKernels

    return TritonKernels(device_of(tiny), torch.float16 if tiny else torch.bfloat16)


def quantised_kernels(tiny: bool) -> Report:
    """Each published kind of weight against the reference, alone and as experts; and 8-bit KV."""
    hidden, width = (32, 32) if tiny else (2048, 768)
    shape = KernelShape(hidden, width, 1, 1, 8, False, 1, 16, expert_width=width)
    shape = replace(shape, routing=None if tiny else Routing(8))
    rows = [
        {"weights": name, **asdict(x)}
        for name, kind in list(PUBLISHED_KINDS.items())[: 1 if tiny else None]
        for x in check_kernels(_kernels(tiny), replace(shape, weights=kind))
    ]
    cached = replace(shape, int8_kv=True, heads=1 if tiny else 16, head_dim=8 if tiny else 128)
    cases = {"rope_store": cases_of(cached)["rope_store"]} if tiny else None
    rows += [{"kv": "int8", **asdict(x)} for x in check_kernels(_kernels(tiny), cached, cases)]
    return {"ok": not any(row["problem"] for row in rows), "checks": rows}


def quantised_products(tiny: bool) -> Report:
    """An 8B model's widest product, for a decode step and for a prefill, beside 16 bits."""
    k, (width, depth) = _kernels(tiny), (32, 128) if tiny else (28672, 4096)

    def rates(weight: Weight) -> Report:
        def seconds(tokens: int) -> float:
            x = torch.randn(tokens, depth, device=k.device, dtype=k.dtype)
            return best_seconds(lambda: k.linear(x, weight, width), k.device)

        size, many = sum(x.nbytes for x in as_tensors("", weight).values()), 40 if tiny else 4096
        step = seconds(16)
        flops = 2 * many * width * depth / seconds(many)
        return {"decode_s": step, "decode_bytes_per_s": size / step, "prefill_flops": flops}

    kinds = list(PUBLISHED_KINDS.items())[: 1 if tiny else None]
    report = {name: rates(k.pack(random_quantised(kind, width, depth))) for name, kind in kinds}
    return report | {"16 bits": rates(k.pack(torch.randn(width, depth)))}
