"""Quantises a 16-bit matrix at load, with no calibration.

Integers get a scale for each group of 32. Several are tried, and the one that loses least is kept.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from volery.kernels.quantised import (
    GROUP,
    MOST_ROTATED_NORM,
    Format,
    Quantised,
    Weight,
    join_rows,
    pack_nibbles,
    rotated,
)
from volery.kernels.reference import Kernels, to_fp8

_VALUES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}  # which bounds the memory for the trials
_WIDER = 1, 1.008, 1.016, 1.024  # than the largest value needs; each rounds the group differently
_NARROWER = 1, 0.96, 0.92, 0.88  # with four bits, it pays to clip


def quantise(weight: Weight, format: Format | None, k: Kernels) -> Weight:
    """One that is quantised already, or whose rows are not whole groups, stays as it is."""
    if not format or isinstance(weight, Quantised):
        return weight
    if format != "fp8" and weight.shape[-1] % GROUP:
        return weight
    rows, format = weight.flatten(0, -2), k.int8_format if format == "int8" else format
    chunks = rows.split(max(_VALUES_AT_ONCE[k.device.type] // rows.shape[1], 1))
    joined = join_rows([_quantise(x.to(k.device).float(), format) for x in chunks])
    assert isinstance(joined, Quantised)
    return joined.map(lambda x: x.unflatten(0, weight.shape[:-1]))


def _quantise(rows: Tensor, format: Format) -> Quantised:
    if format == "fp8":
        values, scales = to_fp8(rows)
        return Quantised(format, values.view(torch.uint8), scales)
    groups = rows.unflatten(1, (-1, GROUP))
    if format == "int8_rotated":
        groups = rotated(groups) / GROUP
    least, most = (0, 15) if format == "int4" else (-127, 127)

    def codes_for(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(least, most)

    def loss(scales: Tensor, zeros: Tensor) -> Tensor:
        codes = codes_for(scales, zeros)
        losses = (codes - zeros).mul_(scales).sub_(groups).square_().sum(2, keepdim=True)
        if format == "int8_rotated":
            losses[_larger_half(codes) > MOST_ROTATED_NORM] = torch.inf
        return losses

    trials = list(_trials(groups, format))
    best = torch.cat([loss(*x) for x in trials], 2).argmin(2, keepdim=True)
    scales, zeros = (torch.cat(x, 2).gather(2, best) for x in zip(*trials, strict=True))
    codes = codes_for(scales, zeros).flatten(1).to(torch.int8).view(torch.uint8)
    if format != "int4":
        return Quantised(format, codes, scales[..., 0].bfloat16())
    return Quantised(format, pack_nibbles(codes), scales[..., 0].bfloat16(), zeros[..., 0].byte())


def _trials(groups: Tensor, format: Format) -> Iterator[tuple[Tensor, Tensor]]:
    """Scales, which bfloat16 holds exactly, and zeros."""
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    step = (high - low) / 15 if format == "int4" else torch.maximum(high, -low) / 127
    if format == "int8_rotated":  # the widest trial keeps this limit, however it rounds
        step = torch.maximum(step, _larger_half(groups) / MOST_ROTATED_NORM)
    for factor in _NARROWER if format == "int4" else _WIDER:
        scales = (step * factor).clamp(min=1e-30).bfloat16().float()
        centred = (7.5 - (low + high) / 2 / scales).round().clamp(0, 15)
        yield scales, centred if format == "int4" else torch.zeros_like(scales)


def _larger_half(groups: Tensor) -> Tensor:
    """Its norm."""
    return groups.unflatten(2, (2, -1)).norm(dim=3).amax(2, keepdim=True)
