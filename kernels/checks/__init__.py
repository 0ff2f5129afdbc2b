"""Checks each kernel against the reference, on seeded inputs of a model's shape. Internal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from volery.kernels.checks import products, sampling, sequences
from volery.kernels.checks.inputs import KernelShape
from volery.kernels.reference import Kernels

__all__ = ["QUANTISING_CASES", "KernelShape", "cases_of", "check_fp8_kernels", "check_kernels"]

# The largest error allowed, as a share of the largest expected value.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_FP8_TOLERANCE = 8e-2  # a value may round the other way, and E4M3's widest step is 1/14


@dataclass(frozen=True)
class CheckResult:
    kernel: str
    problem: str | None  # None if the kernel agrees with the reference
    error: float | None = None


Case = Callable[[Kernels, KernelShape], list[Tensor]]


def check_kernels(
    kernels: Kernels, shape: KernelShape, cases: Mapping[str, Case] | None = None
) -> list[CheckResult]:
    """One result a kernel. A kernel that raises has failed its check."""
    tolerance = _TOLERANCE[torch.bfloat16] if shape.int8_kv else None  # a code may be one off
    if shape.weights and kernels.rounds_x(shape.weights):
        tolerance = _FP8_TOLERANCE  # which holds any rounding to 8 bits
    return _check(kernels, shape, cases or cases_of(shape), tolerance)


def cases_of(shape: KernelShape) -> dict[str, Case]:
    """Those of the kernels that a model with such a layer runs."""
    if shape.lora_rank:
        return {"lora": products.lora}
    if shape.weights:
        experts = {"experts": products.experts} if shape.routing else {}
        return {"quantised_linear": products.quantised_linear, **experts}
    if shape.int8_kv:
        return {"rope_store": sequences.rope_store, "attention": sequences.attention}
    cases = _SHARED_CASES | (_ENCODER_CASES if shape.two_way else _DECODER_CASES)
    if shape.delta:
        cases["delta_net"] = sequences.delta_net
    elif not shape.two_way:
        cases |= {"rope_store": sequences.rope_store, "attention": sequences.attention}
    if shape.routing:
        cases["experts"] = products.experts
    if shape.two_way or shape.activation.startswith("gelu"):
        cases |= {"gelu": products.gelu, "gelu_linear": products.gelu_linear}
    return cases


def check_fp8_kernels(kernels: Kernels, shape: KernelShape) -> list[CheckResult]:
    quantising = _check(kernels, shape, QUANTISING_CASES, _FP8_TOLERANCE)
    product = {"linear_fp8": products.linear_fp8}  # whose result is bfloat16 on the way
    return quantising + _check(kernels, shape, product, _TOLERANCE[torch.bfloat16])


def _check(
    kernels: Kernels, shape: KernelShape, cases: Mapping[str, Case], tolerance: float | None = None
) -> list[CheckResult]:
    reference = Kernels(kernels.device, kernels.dtype)
    results = []
    for name, case in cases.items():
        expected = case(reference, shape)
        try:
            error = max(map(_relative_error, case(kernels, shape), expected))
        except Exception as failure:
            results.append(CheckResult(name, f"{type(failure).__name__}: {failure}"))
            continue
        agrees = error <= (tolerance or _TOLERANCE[expected[0].dtype])
        results.append(CheckResult(name, None if agrees else f"off by {error:.2g}", error))
    return results


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return 1.0
    difference = (actual.float() - expected.float()).abs().max() / expected.float().abs().max()
    return difference.nan_to_num(1.0, 1.0).item()


QUANTISING_CASES: dict[str, Case] = {
    "to_fp8": products.quantise,
    "rms_norm_fp8": products.rms_norm_fp8,
    "silu_mul_fp8": products.silu_mul_fp8,
}
_SHARED_CASES: dict[str, Case] = {
    "linear": products.linear,
    "rms_norm": products.rms_norm,
    "silu_mul": products.silu_mul,
    "gated_linear": products.gated_linear,
}
_ENCODER_CASES: dict[str, Case] = {
    "layer_norm": products.layer_norm,
    "two_way_attention": sequences.two_way_attention,
}
_DECODER_CASES: dict[str, Case] = {
    "logits": products.logits,
    "penalize": sampling.penalize,
    "score_floor": sampling.score_floor,
    "gumbel_argmax": sampling.gumbel_argmax,
}
