"""The cases of the products and the norms."""

import math

import torch
from torch import Tensor

from volery.kernels.checks.inputs import KernelShape, random, random_quantised
from volery.kernels.interface import EXPERT_WIDTH_STEP, ExpertWeights, Fp8, Lora
from volery.kernels.quantised import Weight
from volery.kernels.reference import Kernels, to_fp8


def linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    width = 83  # not a whole number of panels
    weight = k.pack(random(k, width, shape.hidden, dtype=torch.bfloat16))
    return [
        k.linear(random(k, 1, shape.hidden), weight, width),
        k.linear(random(k, 8, shape.hidden), weight, width, random(k, width)),
        k.linear(random(k, 211, shape.hidden), weight, width, random(k, 211, width)),
        k.embed(torch.arange(width, device=k.device), weight),
    ]


def quantised_linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    assert shape.weights
    depth = _whole_groups(shape.hidden, shape)
    weight = k.pack(random_quantised(shape.weights, 80, depth))
    return [
        k.linear(random(k, 1, depth), weight, 80),
        k.linear(random(k, 8, depth), weight, 80, random(k, 80)),
        k.linear(random(k, 150, depth), weight, 80, random(k, 150, 80)),
        k.linear(random(k, 3, depth), k.pack(random_quantised(shape.weights, 5, depth)), 5),
    ]


def lora(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """Three slots, whose spare ranks hold NaN. The last case has tokens enough not to be split."""
    rank, widths = shape.lora_rank, (150, 16, 7, 33)
    ranks = torch.tensor([[rank, 4, 0, 4], [0, 0, 0, 0], [4, rank, rank, 0]], dtype=torch.int32)
    down = random(k, 3, len(widths), rank, shape.hidden) / shape.hidden**0.5
    up = random(k, 3, rank, sum(widths))
    for slot, own in enumerate(ranks.tolist()):
        for part, columns in enumerate(up[slot].split(widths, 1)):
            down[slot, part, own[part] :], columns[own[part] :] = math.nan, math.nan
    weights = Lora(down, up, ranks.to(k.device), widths)

    def case(slots: list[int], add: Tensor | None) -> Tensor:
        own = torch.tensor(slots, dtype=torch.int32, device=k.device)
        return k.lora(random(k, len(slots), shape.hidden), own, weights, add)

    return [
        case([2], None),
        case([0, -1, 2, 2, 1, 0, -1] * 3, random(k, sum(widths))),
        case([0] * 29 + [-1] * 230 + [2, 0], random(k, 261, sum(widths))),
    ]


def _whole_groups(size: int, shape: KernelShape, step: int = 1) -> int:
    step = math.lcm(step, (shape.weights and shape.weights.group) or 1)
    return math.ceil(size / step) * step


def logits(k: Kernels, shape: KernelShape) -> list[Tensor]:
    weight = k.pack(random(k, 83, shape.hidden, dtype=torch.bfloat16))
    return [k.logits(random(k, 3, shape.hidden), weight, 83).to(k.dtype)]


def gated_linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """The last has rows enough for a GPU's fused form, and more than one band of its tiles."""
    cases: tuple[tuple[int, int, Tensor | None], ...]
    cases = (29, 96, None), (29, 64, random(k, 128)), (29, 41, random(k, 82))
    cases += (2, 64, random(k, 2, 128)), (1100, 144, None)
    return [
        k.gated_linear(
            random(k, rows, shape.hidden) / shape.hidden**0.5,
            k.pack(random(k, 2 * width, shape.hidden, dtype=torch.bfloat16)),
            width,
            bias,
        )
        for rows, width, bias in cases
    ]


def _widened(x: Fp8) -> list[Tensor]:
    """The values alone too, so that a row of small numbers counts as much as any."""
    return [x.values.float() * x.scales, x.values.float()]


def quantise(k: Kernels, shape: KernelShape) -> list[Tensor]:
    sizes = torch.tensor([[0], [1e-3], [1], [50]], device=k.device, dtype=k.dtype)
    return _widened(k.to_fp8(sizes * random(k, 4, shape.heads * shape.head_dim)))


def rms_norm_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return _widened(k.rms_norm_fp8(random(k, 19, shape.hidden), random(k, shape.hidden), 1e-6))


def silu_mul_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return _widened(k.silu_mul_fp8(4 * random(k, 19, 2 * shape.intermediate)))


def linear_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """The deepest product of a layer, where fast accumulation loses the most."""
    weight = to_fp8(random(k, 96, shape.intermediate))
    return [
        k.linear_fp8(to_fp8(random(k, rows, shape.intermediate)), weight, add)
        for rows, add in ((1, None), (8, 30 * random(k, 96)), (211, 30 * random(k, 211, 96)))
    ]


def rms_norm(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return [k.rms_norm(random(k, 19, shape.hidden), random(k, shape.hidden), 1e-6)]


def silu_mul(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return [k.silu_mul(4 * random(k, 19, 2 * shape.intermediate))]


def layer_norm(k: Kernels, shape: KernelShape) -> list[Tensor]:
    x, residual = 3 + random(k, 2, 19, shape.hidden)
    weight, bias = random(k, shape.hidden), random(k, shape.hidden).flip(0)
    return [
        k.layer_norm(x.clone(), None, weight, None, 1e-5),
        k.layer_norm(x.clone(), residual.clone(), weight, bias, 1e-12),
    ]


def gelu(k: Kernels, shape: KernelShape) -> list[Tensor]:
    x, tanh = 4 * random(k, 19, 2 * shape.intermediate), shape.activation == "gelu_tanh"
    return [k.gelu(x, gated, tanh) for gated in (False, True)]


def gelu_linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    x = 3 * random(k, 29, shape.hidden) / shape.hidden**0.5
    return [
        k.gelu_linear(
            x,
            k.pack(random(k, rows, shape.hidden)),
            width,
            random(k, rows),
            rows > width,
            shape.activation == "gelu_tanh",
        )
        for rows, width in ((83, 83), (128, 64), (82, 41))
    ]


def experts(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """A few experts of the real size. The second has no tokens, and the first has them all."""
    assert shape.routing
    count, hidden = shape.routing.top_k + 3, _whole_groups(shape.hidden, shape)
    width = _whole_groups(min(shape.expert_width, 1024), shape, EXPERT_WIDTH_STEP)

    def stack(rows: int, depth: int) -> Weight:
        if shape.weights:
            return k.pack(random_quantised(shape.weights, count, rows, depth))
        return k.pack((random(k, count, rows, depth) / depth**0.5).bfloat16())

    scales = random(k, count, dtype=torch.float32)
    weights = ExpertWeights(stack(2 * width, hidden), stack(hidden, width), scales=scales)
    if shape.expert_bias:
        weights = weights._replace(
            gate_up_bias=random(k, count, 2 * width), down_bias=random(k, count, hidden)
        )
    results = []
    for tokens in (1, 70):
        scores = random(k, tokens, count)
        scores[:, 0], scores[:, 1] = 4, -9
        results.append(k.experts(4 * random(k, tokens, hidden), scores, weights, shape.routing))
    return results
