"""Checks each kernel against the reference, on seeded inputs of a model's shape. Internal."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from volery.kernels.interface import Fp8, PagedBatch, PenaltyRows
from volery.kernels.reference import Kernels, to_fp8

# The largest error allowed, as a share of the largest expected value.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_FP8_TOLERANCE = 8e-2  # a value may round the other way, and E4M3's widest step is 1/14

# (queries, keys) of each sequence: decodes, a whole prompt and a prompt's later chunk.
_SEQUENCES = ((1, 1), (1, 150), (37, 37), (70, 141), (1, 17), (2, 5))


@dataclass(frozen=True)
class KernelShape:
    """The sizes that the kernels are specialised for."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    vocab: int
    block_size: int
    two_way: bool = False  # an encoder needs other kernels than a decoder


@dataclass(frozen=True)
class CheckResult:
    kernel: str
    problem: str | None  # None if the kernel agrees with the reference
    error: float | None = None


Case = Callable[[Kernels, KernelShape], list[Tensor]]


def check_kernels(kernels: Kernels, shape: KernelShape) -> list[CheckResult]:
    """One result a kernel. A kernel that raises has failed its check."""
    return _check(kernels, shape, cases_of(shape))


def cases_of(shape: KernelShape) -> dict[str, Case]:
    return _SHARED_CASES | (_ENCODER_CASES if shape.two_way else _DECODER_CASES)


def check_fp8_kernels(kernels: Kernels, shape: KernelShape) -> list[CheckResult]:
    quantising = _check(kernels, shape, QUANTISING_CASES, _FP8_TOLERANCE)
    product = {"linear_fp8": _linear_fp8}  # whose result is bfloat16 on the way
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


def _random(k: Kernels, *size: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same values whenever the size is the same."""
    generator = torch.Generator().manual_seed(sum(size))
    return torch.randn(size, generator=generator).to(k.device, dtype or k.dtype)


def _paged_batch(k: Kernels, shape: KernelShape) -> tuple[PagedBatch, Tensor]:
    """_SEQUENCES on shuffled blocks, and a cache that holds NaN in every slot but theirs."""
    size = shape.block_size
    table_starts = [0, *accumulate(-(-keys // size) for _, keys in _SEQUENCES)]
    blocks = table_starts.pop() + 1
    table = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).tolist()
    used = torch.zeros(blocks * size, dtype=torch.bool)
    positions: list[int] = []
    slots: list[int] = []
    for (queries, keys), start in zip(_SEQUENCES, table_starts, strict=True):
        own = [table[start + i // size] * size + i % size for i in range(keys)]
        used[own] = True
        positions += range(keys - queries, keys)
        slots += own[-queries:]
    query_starts = [0, *accumulate(queries for queries, _ in _SEQUENCES)]
    batch = PagedBatch.of(
        k.device,
        positions=positions,
        slots=slots,
        query_starts=query_starts,
        kv_lens=[keys for _, keys in _SEQUENCES],
        table_starts=table_starts,
        block_table=table,
    )
    content = _random(k, 2, blocks, shape.kv_heads, size, shape.head_dim)
    content.masked_fill_(~used.view(blocks, 1, size, 1).to(k.device), torch.nan)
    cache = content.clone()
    k.keys(cache).copy_(content[0])
    return batch, cache


def _linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    width = 83  # not a whole number of panels
    weight = k.pack(_random(k, width, shape.hidden, dtype=torch.bfloat16))
    return [
        k.linear(_random(k, 1, shape.hidden), weight, width),
        k.linear(_random(k, 8, shape.hidden), weight, width, _random(k, width)),
        k.linear(_random(k, 211, shape.hidden), weight, width, _random(k, 211, width)),
        k.embed(torch.arange(width, device=k.device), weight),
    ]


def _logits(k: Kernels, shape: KernelShape) -> list[Tensor]:
    weight = k.pack(_random(k, 83, shape.hidden, dtype=torch.bfloat16))
    return [k.logits(_random(k, 3, shape.hidden), weight, 83).to(k.dtype)]


def _gated_linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """The last has rows enough for a GPU's fused form, and more than one band of its tiles."""
    cases = (29, 96, None), (29, 64, _random(k, 128)), (29, 41, _random(k, 82)), (1100, 144, None)
    return [
        k.gated_linear(
            _random(k, rows, shape.hidden) / shape.hidden**0.5,
            k.pack(_random(k, 2 * width, shape.hidden, dtype=torch.bfloat16)),
            width,
            bias,
        )
        for rows, width, bias in cases
    ]


def _widened(x: Fp8) -> list[Tensor]:
    """The values alone too, so that a row of small numbers counts as much as any."""
    return [x.values.float() * x.scales, x.values.float()]


def _to_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    sizes = torch.tensor([[0], [1e-3], [1], [50]], device=k.device, dtype=k.dtype)
    return _widened(k.to_fp8(sizes * _random(k, 4, shape.heads * shape.head_dim)))


def _rms_norm_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return _widened(k.rms_norm_fp8(_random(k, 19, shape.hidden), _random(k, shape.hidden), 1e-6))


def _silu_mul_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return _widened(k.silu_mul_fp8(4 * _random(k, 19, 2 * shape.intermediate)))


def _linear_fp8(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """The deepest product of a layer, where fast accumulation loses the most."""
    weight = to_fp8(_random(k, 96, shape.intermediate))
    return [
        k.linear_fp8(to_fp8(_random(k, rows, shape.intermediate)), weight, add)
        for rows, add in ((1, None), (8, 30 * _random(k, 96)), (211, 30 * _random(k, 211, 96)))
    ]


def _rms_norm(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return [k.rms_norm(_random(k, 19, shape.hidden), _random(k, shape.hidden), 1e-6)]


def _silu_mul(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return [k.silu_mul(4 * _random(k, 19, 2 * shape.intermediate))]


def _layer_norm(k: Kernels, shape: KernelShape) -> list[Tensor]:
    x, residual = 3 + _random(k, 2, 19, shape.hidden)
    weight, bias = _random(k, shape.hidden), _random(k, shape.hidden).flip(0)
    return [
        k.layer_norm(x.clone(), None, weight, None, 1e-5),
        k.layer_norm(x.clone(), residual.clone(), weight, bias, 1e-12),
    ]


def _gelu(k: Kernels, shape: KernelShape) -> list[Tensor]:
    return [k.gelu(4 * _random(k, 19, 2 * shape.intermediate), gated) for gated in (False, True)]


def _gelu_linear(k: Kernels, shape: KernelShape) -> list[Tensor]:
    x = 3 * _random(k, 29, shape.hidden) / shape.hidden**0.5
    return [
        k.gelu_linear(
            x, k.pack(_random(k, rows, shape.hidden)), width, _random(k, rows), rows > width
        )
        for rows, width in ((83, 83), (128, 64), (82, 41))
    ]


def _two_way_attention(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """The batch is padded, with sequences that have no tokens and tokens that are NaN."""
    starts = [0, *accumulate((1, 150, 37, 64, 0, 0))]
    qkv = _random(k, starts[-1] + 3, shape.heads + 2 * shape.kv_heads, shape.head_dim)
    qkv[starts[-1] :] = torch.nan
    batch = 1.5 * qkv, torch.tensor(starts, dtype=torch.int32, device=k.device), shape.kv_heads
    return [k.two_way_attention(*batch, reach)[: starts[-1]] for reach in (0, 20)]


def _rope_store(k: Kernels, shape: KernelShape) -> list[Tensor]:
    batch, cache = _paged_batch(k, shape)
    qkv = _random(k, len(batch.slots), (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    angles = _random(k, 150, shape.head_dim // 2, dtype=torch.float32)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    qk_norm = _random(k, 2, shape.head_dim) if shape.qk_norm else None
    q = k.rope_store(qkv, cache, batch, rope, qk_norm, 1e-6)
    return [q, k.keys(cache).nan_to_num(1.0), cache[1].nan_to_num(1.0)]


def _attention(k: Kernels, shape: KernelShape) -> list[Tensor]:
    batch, cache = _paged_batch(k, shape)
    q = 2 * _random(k, len(batch.slots), shape.heads, shape.head_dim)
    # Candidates of 23 tokens after 9 shared ones, and beams of 1 to 6 tokens in any written slots.
    behind = (batch.positions - 9).clamp(min=0) // 23 * 23
    gaps = torch.stack([torch.full_like(behind, 9), 9 + behind], dim=1)
    suffixes = torch.stack([batch.slots.roll(i) for i in range(6)], dim=1)
    suffixes[::2, 3:] = suffixes[::4, 1:] = -1
    prompts = batch.kv_lens - batch.query_starts.diff() + 1
    beams = batch._replace(kv_lens=prompts, suffixes=suffixes)
    results = [k.attention(q, cache, x) for x in (batch, batch._replace(gaps=gaps), beams)]
    return results + _shared_attention(k, shape)


def _shared_attention(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """Two interleaved groups, one of them over a tile's worth, beside a loner and a prompt.

    They are padded twice: a little, and to far more sequences than there are.
    """
    size = shape.block_size
    shared = [-(-70 // size), 1]  # each group's blocks
    kinds = [0, 1, 0, None, 1, *[0] * (64 * shape.kv_heads // shape.heads), None]
    prefixes = [[*range(shared[0])], [shared[0]]]
    tables, fresh = [], sum(shared)
    for kind in kinds:
        tables.append([*([] if kind is None else prefixes[kind]), fresh])
        fresh += 1
    lens = [(len(table) - 1) * size + 1 + i % size for i, table in enumerate(tables)]
    lens[-1] = 3
    members = [[i for i, kind in enumerate(kinds) if kind == group] for group in (0, 1)]
    ints = partial(torch.tensor, dtype=torch.int32, device=k.device)
    content = _random(k, 2, fresh, shape.kv_heads, size, shape.head_dim)
    k.keys(cache := content.clone()).copy_(content[0])

    def attend(padding: int, grouped: bool, prompt: int) -> Tensor:
        zeros, tokens = [0] * padding, len(kinds) - 1 + prompt
        batch = PagedBatch(
            positions=ints([]),
            slots=ints([]),
            query_starts=ints([*range(len(kinds)), tokens] + [tokens] * padding),
            kv_lens=ints(lens + zeros),
            table_starts=ints([0, *accumulate(map(len, tables[:-1])), *zeros]),
            block_table=ints([block for table in tables for block in table]),
        )
        if grouped:
            shared_lens = [0 if kind is None else shared[kind] * size for kind in kinds]
            batch = batch._replace(
                members=ints(members[0] + members[1] + zeros),
                group_starts=ints([0, *accumulate(map(len, [*members, []]))]),
                shared_lens=ints(shared_lens + zeros),
            )
        q = 2 * _random(k, tokens + padding, shape.heads, shape.head_dim)
        return k.attention(q, cache, batch)[:tokens]

    return [attend(2, grouped=True, prompt=3), attend(600 // shape.kv_heads, False, prompt=1)]


def _penalize(k: Kernels, shape: KernelShape) -> list[Tensor]:
    logits, width = _random(k, 4, shape.vocab, dtype=torch.float32), min(700, shape.vocab)
    ids = _random(k, 3, shape.vocab, dtype=torch.float32).argsort()[:, :width].int().contiguous()
    terms = _random(k, 3, width, 2, dtype=torch.float32).abs() + 0.5
    columns = torch.tensor([[3, 1], [0, 2], [1, width - 1]], dtype=torch.int32, device=k.device)
    k.penalize(logits, PenaltyRows._make([*columns, width - 1]), ids, terms)
    return [logits]


def _score_floor(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """Rows enough for a GPU's search. Some have ties, and some have tokens that are ruled out."""
    scores = 6 * _random(k, 16, shape.vocab, dtype=torch.float32)
    scores[4:8], scores[8:12, ::3] = scores[4:8].round(), -torch.inf
    scores[12:] -= scores[12:].amax(1, keepdim=True)
    top_k = torch.tensor([1, 20, 20, shape.vocab] * 4, dtype=torch.int32, device=k.device)
    return [k.score_floor(scores, top_k, torch.tensor([1, 1, 0.9, 0.7] * 4, device=k.device))]


def _gumbel_argmax(k: Kernels, shape: KernelShape) -> list[Tensor]:
    scores = _random(k, 4, shape.vocab, dtype=torch.float32)
    floor = torch.tensor([-torch.inf, -torch.inf, 0, 1], device=k.device)
    keys = torch.tensor([0, -1, 0x123456789ABCDEF, -0x76543210FEDCBA9], device=k.device)
    return [scores.gather(1, k.gumbel_argmax(scores, floor, keys)[:, None])]


QUANTISING_CASES: dict[str, Case] = {
    "to_fp8": _to_fp8,
    "rms_norm_fp8": _rms_norm_fp8,
    "silu_mul_fp8": _silu_mul_fp8,
}
_SHARED_CASES: dict[str, Case] = {
    "linear": _linear,
    "rms_norm": _rms_norm,
    "silu_mul": _silu_mul,
    "gated_linear": _gated_linear,
}
_ENCODER_CASES: dict[str, Case] = {
    "layer_norm": _layer_norm,
    "gelu": _gelu,
    "gelu_linear": _gelu_linear,
    "two_way_attention": _two_way_attention,
}
_DECODER_CASES: dict[str, Case] = {
    "logits": _logits,
    "rope_store": _rope_store,
    "attention": _attention,
    "penalize": _penalize,
    "score_floor": _score_floor,
    "gumbel_argmax": _gumbel_argmax,
}
