"""The C++ products with quantised weights, against float64."""

import pytest
import torch

from volery.kernels.checks.inputs import PUBLISHED_KINDS, random_quantised
from volery.kernels.cpu.kernels import CpuKernels

from support.products import assert_exact

each_kind = pytest.mark.parametrize("kind", PUBLISHED_KINDS.values(), ids=PUBLISHED_KINDS)


@each_kind
def test_the_product_loses_nothing_but_the_rounding_of_x(kind):
    assert_exact(CpuKernels(), kind)


@each_kind
def test_a_row_does_not_depend_on_its_batch(kind):
    k, x = CpuKernels(), torch.randn(101, 384) * torch.rand(101, 1)
    x[5], x[6, 40], x[7, 383] = 0, torch.nan, torch.inf
    packed = k.pack(random_quantised(kind, 128, 384))
    alone = torch.cat([k.gated_linear(row[None], packed, 64, None) for row in x])
    for count in (2, 3, 5, 8, 13, 101):
        together = k.gated_linear(x[:count], packed, 64, None)
        torch.testing.assert_close(together, alone[:count], atol=0, rtol=0, equal_nan=True)
    assert not alone[5].any()
    assert alone[6].isnan().all()
    assert alone[8:].isfinite().all()


def test_a_weight_of_another_size_is_refused():
    k = CpuKernels()
    packed = k.pack(random_quantised(PUBLISHED_KINDS["int8 in groups"], 32, 64))
    for depth, width, weight in (
        (96, 32, packed),
        (64, 99, packed),
        (64, 32, packed[:, :99].clone()),
    ):
        with pytest.raises(RuntimeError, match="volery"):
            k.linear(torch.randn(2, depth), weight, width)
