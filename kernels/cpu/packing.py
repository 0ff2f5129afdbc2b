"""Lays weights out in the panels that csrc/linear.h and csrc/quantised.h describe."""

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.quantised import FORMATS, GROUP, Quantised, unpack_nibbles

_HEADER_INTS = 16


def float_panels(weight: Tensor, width: int) -> Tensor:
    """[..., out, in] -> [..., panels, in, width, in two dimensions]. It may be a view."""
    halves = _whole_panels(weight, width).unflatten(-2, (-1, 2, width // 2)).movedim(-1, -3)
    return halves.mT if weight.dtype == torch.bfloat16 else halves


def quantised_panels(weight: Quantised, width: int) -> Tensor:
    """[..., out, in] -> uint8 [..., panels, bytes]."""
    stack = weight.shape[:-2]
    weight = weight.map(lambda x: _whole_panels(x, width).flatten(0, -2))
    depth, groups = weight.shape[1], weight.scales.shape[1]
    codes = unpack_nibbles(weight.codes) if weight.per_byte == 2 else weight.codes
    if groups == 1:  # x is filled up likewise
        codes = F.pad(codes, (0, -depth % GROUP))
    if weight.format.startswith("int"):
        codes = codes.unflatten(1, (-1, 4, GROUP // 4)).mT.flatten(1)
        codes = codes if weight.format == "int4" else codes ^ 128
    group = codes.shape[1] // groups
    words = codes.contiguous().view(torch.int32)
    halves = words.view(-1, 2, width // 2, groups, group // 4)
    if weight.per_byte == 2:
        halves = halves[:, :1] | halves[:, 1:] << 4
    steps = halves.permute(0, 3, 4, 1, 2)

    def as_bytes(x: Tensor, start: int) -> Tensor:
        return x.flatten(start).contiguous().view(torch.uint8)

    narrow = weight.scales.bfloat16()
    scales = narrow if torch.equal(narrow.float(), weight.scales.float()) else weight.scales.float()
    heads = [scales] if weight.zeros is None else [scales, weight.zeros.bfloat16()]
    body = torch.cat([*(as_bytes(float_panels(x, width), 2) for x in heads), as_bytes(steps, 2)], 2)

    header = torch.zeros(len(body), _HEADER_INTS, dtype=torch.int32)
    header[:, :4] = torch.tensor([FORMATS.index(weight.format), depth, group, scales.itemsize])
    row_scales = torch.ones(len(codes), 1) if weight.row_scales is None else weight.row_scales
    parts = header, float_panels(row_scales, width), body
    return torch.cat([as_bytes(x, 1) for x in parts], 1).unflatten(0, (*stack, -1))


def _whole_panels(weight: Tensor, width: int) -> Tensor:
    padding = -weight.shape[-2] % width
    return F.pad(weight, (0, 0, 0, padding)) if padding else weight
