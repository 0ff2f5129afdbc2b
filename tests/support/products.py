"""float64 as the judge of a product with quantised weights."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from volery.kernels.checks.inputs import PUBLISHED_KINDS, random_quantised
from volery.kernels.quantised import WeightKind, rotated

CPU_KINDS = PUBLISHED_KINDS | {"int8, rotated": WeightKind("int8_rotated", 32)}


def random_weight(kind, *size):
    if kind.format != "int8_rotated":
        return random_quantised(kind, *size)
    plain = random_quantised(kind._replace(format="int8"), *size)
    small = plain.codes.view(torch.int8) // 3  # so that no half's norm is over the limit
    return replace(
        plain, format=kind.format, codes=small.view(torch.uint8), scales=plain.scales / 2
    )


def assert_exact(k, kind):
    """x is whole numbers within the CPU's limits, times a power of two for each group, so that
    rounding keeps it."""
    shapes = [(1, 45, 256), (2, 4200, 128), (7, 45, 384), (13, 45, 128), (101, 45, 256)]
    for rows, width, depth in shapes + [(5, 45, 42)] * (not kind.group):
        weight = random_weight(kind, width, depth)
        x = torch.randint(-31, 32, (rows, 12, 32)).float()
        x[0] = 31
        x[:, :, 3], x[:, :, 11] = torch.randint(2, (rows, 12)) * 254 - 127, 0
        x = rotated(x) / 4 if kind.format == "int8_rotated" else x
        x = (x * 2.0 ** torch.randint(-9, -4, (rows, 12, 1))).flatten(1)[:, :depth].contiguous()
        expected = F.linear(x.double(), weight.widened().double()).float()
        torch.testing.assert_close(
            k.linear(x, k.pack(weight), width), expected, atol=1e-4, rtol=1e-5
        )
