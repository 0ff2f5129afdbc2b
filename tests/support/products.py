"""float64 as the judge of a product with quantised weights."""

import torch
import torch.nn.functional as F

from volery.kernels.checks.inputs import random_quantised


def assert_exact(k, kind):
    """x is whole numbers times a power of two for each group, so that rounding keeps it."""
    for rows, depth in [(1, 256), (7, 384), (13, 128), (101, 256)] + [(5, 42)] * (not kind.group):
        weight = random_quantised(kind, 45, depth)
        x = torch.randint(-127, 128, (rows, 12, 32)).float()
        x[:, :, 3], x[0] = -127, 127
        x = (x * 2.0 ** torch.randint(-9, -4, (rows, 12, 1))).flatten(1)[:, :depth].contiguous()
        expected = F.linear(x.double(), weight.widened().double()).float()
        torch.testing.assert_close(k.linear(x, k.pack(weight), 45), expected, atol=1e-4, rtol=1e-5)
