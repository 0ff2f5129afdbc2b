"""The reference against float64 arithmetic written from the definitions."""

import math

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from volery.kernels.checks import KernelShape, check_kernels
from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.interface import PagedBatch
from volery.kernels.reference import Kernels, to_fp8
from volery.kernels.select import verified

CPU = torch.device("cpu")
SHAPE = KernelShape(48, 100, 6, 2, 16, True, 320, 4)


@pytest.fixture(params=["torch", "c++"])
def k(request):
    torch.manual_seed(0)
    return CpuKernels() if request.param == "c++" else Kernels(CPU, torch.float32)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("queries", [1, 5, 300])
def test_attention_is_softmax_over_the_visible_keys(k, queries):
    length, heads, kv_heads, dim, block = 300, 6, 2, 32, 16
    keys, values = torch.randn(2, length, kv_heads, dim)
    q = 3 * torch.randn(queries, heads, dim)
    table = torch.randperm(40)[:19]
    cache = torch.full((2, 40, kv_heads, block, dim), torch.nan)
    for i in range(length):
        k.keys(cache)[table[i // block], :, i % block] = keys[i]
        cache[1, table[i // block], :, i % block] = values[i]
    batch = PagedBatch(None, None, ints([0, queries]), ints([length]), ints([0]), table.int())

    actual = k.attention(q, cache, batch)

    for i in range(queries):
        seen = length - queries + i + 1
        for head in range(heads):
            scores = keys[:seen, head // 3].double() @ q[i, head].double() / math.sqrt(dim)
            expected = scores.softmax(0) @ values[:seen, head // 3].double()
            assert (actual[i, head] - expected).abs().max() < 2e-5


def softmax_over(q, cache, k, slots):
    """One query's heads over the keys in these slots, in float64."""
    slots = torch.tensor(slots)
    keys, values = (x[slots // 16, :, slots % 16].double() for x in (k.keys(cache), cache[1]))
    return torch.stack(
        [
            (keys[:, h // 3] @ q[h].double() / 32**0.5).softmax(0) @ values[:, h // 3]
            for h in range(6)
        ]
    )


def test_a_candidate_sees_the_prefix_and_itself(k):
    shared, sizes = 21, [1, 150, 3, 200, 1, 40]
    firsts = torch.tensor([shared, *sizes]).cumsum(0).tolist()
    gap_ends = [shared] * shared + [
        at for at, n in zip(firsts, sizes, strict=False) for _ in range(n)
    ]
    length, gaps = firsts[-1], ints([[shared, end] for end in gap_ends])
    q, cache = 3 * torch.randn(length, 6, 32), torch.randn(2, 30, 2, 16, 32)
    batch = PagedBatch(
        None, None, ints([0, length]), ints([length]), ints([0]), ints(range(30)), gaps
    )
    for i, actual in enumerate(k.attention(q, cache, batch)):
        seen = [j for j in range(i + 1) if j < shared or j >= gap_ends[i]]
        assert (actual - softmax_over(q[i], cache, k, seen)).abs().max() < 2e-5


def test_a_beam_sees_the_prompt_and_its_own_slots(k):
    lengths = [1, 2, 140, 7] * 5  # more beams than the prompt has tokens
    own = [(16 + torch.randperm(400)[:n]).tolist() for n in lengths]
    suffixes = ints([slots + [-1] * (140 - len(slots)) for slots in own])
    q, cache = 3 * torch.randn(20, 6, 32), torch.randn(2, 30, 2, 16, 32)
    k.keys(cache)[0, :, 5:] = cache[1, 0, :, 5:] = torch.nan
    batch = PagedBatch(None, None, ints([0, 20]), ints([5]), ints([0]), ints([0]), None, suffixes)
    for i, actual in enumerate(k.attention(q, cache, batch)):
        assert (actual - softmax_over(q[i], cache, k, [*range(5), *own[i]])).abs().max() < 2e-5


def test_the_fp8_product_is_that_of_the_rounded_values():
    """Each value is rounded here by search, among the numbers that E4M3's bits can spell."""
    grid = [m / 8 * 2.0**-6 for m in range(8)]
    grid += [(1 + m / 8) * 2.0 ** (e - 7) for e in range(1, 16) for m in range(8)][:-1]
    grid = torch.tensor(grid, dtype=torch.float64)

    def rounded(x):
        scales = x.abs().amax(1, keepdim=True).double().clamp(min=1e-30) / grid.max()
        return x.sign() * grid[((x / scales).abs()[..., None] - grid).abs().argmin(-1)] * scales

    torch.manual_seed(0)
    x, weight, add = torch.randn(5, 64), torch.randn(32, 64), torch.randn(5, 32)
    x *= torch.tensor([1e-4, 1, 0, 30, 1e4])[:, None]  # one scale for all would flush the first
    actual = Kernels(CPU, torch.float32).linear_fp8(to_fp8(x), to_fp8(weight), None)
    expected = rounded(x) @ rounded(weight).T
    assert ((actual - expected).abs().amax(1) <= 1e-5 * expected.abs().amax(1)).all()
    assert torch.equal(
        Kernels(CPU, torch.float32).linear_fp8(to_fp8(x), to_fp8(weight), add), actual + add
    )


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (7, 1), (503, 0.8), (40, 0.5), (503, 1e-9)])
def test_the_floor_keeps_what_transformers_keeps(k, top_k, top_p):
    scores = 3 * torch.randn(50, 503)
    scores[:, ::50] = -torch.inf
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, scores)).isfinite()
    floor = k.score_floor(scores, ints([top_k] * 50), torch.full((50,), float(top_p)))
    assert torch.equal((scores >= floor[:, None]) & scores.isfinite(), expected)


@pytest.mark.parametrize("spacing", [1, 1 << 32, 0x9E3779B97F4A7])
def test_draws_follow_the_softmax(k, spacing):
    draws, scores = 40_000, torch.linspace(-3, 1, 21)
    keys = torch.arange(draws) * spacing
    ids = k.gumbel_argmax(scores.repeat(draws, 1), torch.full((draws,), -2.9), keys)
    counts = ids.bincount(minlength=21)
    expected = scores[1:].softmax(0) * draws
    assert counts[0] == 0
    assert ((counts[1:] - expected) ** 2 / expected).sum() < 43.8  # chi-squared, 19 d.f., p = 0.001


class Faulty(Kernels):
    name = "faulty"

    def silu_mul(self, gate_up):
        return super().silu_mul(gate_up) * 1.001

    def attention(self, q, cache, batch):
        return super().attention(q, cache, batch) + 0 * cache.sum()  # reads the unused slots

    def rms_norm(self, x, weight, eps):
        if x.dim() == 2:
            raise RuntimeError("out of registers")
        return super().rms_norm(x, weight, eps)


def test_a_kernel_that_fails_its_check_is_replaced_loudly(caplog):
    kernels = verified(Faulty(CPU, torch.float32), SHAPE)
    assert kernels.name == "faulty (torch for rms_norm, silu_mul, gated_linear, attention)"
    assert caplog.text.count("FALLING BACK") == 4
    assert "out of registers" in caplog.text
    assert not any(result.problem for result in check_kernels(kernels, SHAPE))
