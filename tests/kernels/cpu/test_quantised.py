"""The C++ products with quantised weights, against float64."""

import pytest
import torch

from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.quantised import Quantised, rotated
from volery.kernels.reference import Kernels
from volery.workers.models.layers.quantise import quantise

from support.products import CPU_KINDS, assert_exact, random_weight

each_kind = pytest.mark.parametrize("kind", CPU_KINDS.values(), ids=CPU_KINDS)


@each_kind
def test_the_product_loses_nothing_but_the_rounding_of_x(kind):
    assert_exact(CpuKernels(), kind)


@each_kind
def test_a_row_does_not_depend_on_its_batch(kind):
    k, x = CpuKernels(), torch.randn(101, 384) * torch.rand(101, 1)
    x[5], x[6, 40], x[7, 383] = 0, torch.nan, torch.inf
    packed = k.pack(random_weight(kind, 128, 384))
    alone = torch.cat([k.gated_linear(row[None], packed, 64, None) for row in x])
    for count in (2, 3, 5, 8, 13, 101):
        together = k.gated_linear(x[:count], packed, 64, None)
        torch.testing.assert_close(together, alone[:count], atol=0, rtol=0, equal_nan=True)
    assert not alone[5].any()
    assert alone[6].isnan().all()
    assert alone[8:].isfinite().all()


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("format", ["int8", "int4", "int8_rotated"])
def test_no_sum_overflows_when_x_points_along_the_weights(format, size):
    torch.manual_seed(0)
    k, runs = CpuKernels(), torch.ones(32, 32).tril()
    rows = torch.cat([runs, runs.T, runs.view(32, 4, 8).mT.flatten(1), torch.randn(500, 32)])
    rows = torch.cat([rows, rows.sign(), rotated(rows)])
    rows = torch.cat([rows, -rows])
    if format == "int8":  # as published, with every code
        codes = (rows / rows.abs().amax(1, keepdim=True) * 127.5 - 0.5).round().to(torch.int8)
        weight = Quantised(format, codes.view(torch.uint8), torch.ones(len(rows), 1))
    else:
        weight = quantise(rows, format, k)
    x = weight.widened() * size
    squares = k.linear(x, k.pack(weight), len(rows)).diagonal()
    torch.testing.assert_close(squares, (x * weight.widened()).sum(1), rtol=0.02, atol=0)


def test_rotated_weights_lose_less_beside_outliers_in_x():
    torch.manual_seed(0)
    k, weight, x = CpuKernels(), torch.randn(256, 512), torch.randn(64, 512)
    x[:, ::32] *= 30
    plain = quantise(weight, "int8", Kernels(k.device, k.dtype))
    errors = [
        (k.linear(x, k.pack(each), 256) - x @ each.widened().T).norm()
        for each in (quantise(weight, "int8", k), plain)
    ]
    assert errors[0] < 0.7 * errors[1]


def test_a_weight_of_another_size_is_refused():
    k = CpuKernels()
    packed = k.pack(random_weight(CPU_KINDS["int8 in groups"], 32, 64))
    for depth, width, weight in (
        (96, 32, packed),
        (64, 99, packed),
        (64, 32, packed[:, :99].clone()),
    ):
        with pytest.raises(RuntimeError, match="volery"):
            k.linear(torch.randn(2, depth), weight, width)
