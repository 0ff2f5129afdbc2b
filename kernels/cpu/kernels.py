"""The kernels in C++, for CPUs: float32 arithmetic on weights kept as stored."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from volery.kernels.cpu.build import load_library
from volery.kernels.cpu.huge_pages import HugePages
from volery.kernels.cpu.packing import float_panels, quantised_panels
from volery.kernels.int8_kv import head_dim_of
from volery.kernels.interface import (
    Activation,
    DeltaSizes,
    DeltaWeights,
    ExpertWeights,
    Lora,
    PagedBatch,
    PenaltyRows,
    Routing,
)
from volery.kernels.quantised import Quantised, Weight, WeightKind
from volery.kernels.reference import Kernels

_ops = torch.ops.volery


class CpuKernels(Kernels):
    """Raises BuildError if the C++ can be neither found in the cache nor built."""

    name = "c++"
    own_attention = True
    int8_format = "int8_rotated"

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        _load_operators()
        self._panel: int = _ops.panel_width()
        self._pages = HugePages()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return CpuKernels, ()  # so that another process loads the operators too

    def pack(self, weight: Weight) -> Tensor:
        """A quantised matrix becomes plain bytes, which say what they are."""
        if isinstance(weight, Quantised):
            return self._pages.copy(quantised_panels(weight, self._panel))
        if weight.dtype not in (torch.bfloat16, torch.float16):
            weight = weight.float()
        return self._pages.copy(float_panels(weight, self._panel)).flatten(-2)

    def rounds_x(self, kind: WeightKind) -> bool:
        return kind.format.startswith("int")

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        column = ids % self._panel
        if weight.dtype == torch.bfloat16:
            column = 2 * column % self._panel + 2 * column // self._panel
        return weight[ids // self._panel, :, column].float().contiguous()

    def linear(self, x: Tensor, weight: Weight, width: int, add: Tensor | None = None) -> Tensor:
        return _ops.linear.default(x, weight, width, add)

    def gated_linear(self, x: Tensor, weight: Weight, width: int, bias: Tensor | None) -> Tensor:
        return _ops.gated_linear.default(x, weight, width, bias)

    def gelu_linear(
        self, x: Tensor, weight: Weight, width: int, bias: Tensor | None, gated: bool, tanh: bool
    ) -> Tensor:
        return _ops.gelu_linear.default(x, weight, width, bias, gated, tanh)

    def lora(self, x: Tensor, slots: Tensor, weights: Lora, add: Tensor | None) -> Tensor:
        return _ops.lora.default(
            x, slots, weights.down, weights.up, weights.ranks, [*weights.widths], add
        )

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, routing: Routing
    ) -> Tensor:
        activation = 1 + get_args(Activation).index(routing.activation)  # as linear.h numbers them
        numbers = routing.top_k, routing.renormalise, activation, routing.slope, routing.limit
        return _ops.experts.default(x, scores, *weights, *numbers)

    def layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        return _ops.layer_norm.default(x, residual, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _ops.rms_norm.default(x, weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return _ops.silu_mul.default(gate_up)

    def keys(self, cache: Tensor) -> Tensor:
        _, blocks, kv_heads, block_size, head_dim = cache.shape
        return cache[0].view(blocks, kv_heads, head_dim, block_size).transpose(2, 3)

    def rope_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        rope: Tensor,
        qk_norm: Tensor | None,
        eps: float,
        stores: bool = True,
    ) -> Tensor:
        places = batch.positions, batch.slots
        return _ops.rope_store.default(qkv, cache, *places, rope, qk_norm, eps, stores)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        pages = batch.query_starts, batch.kv_lens, batch.table_starts, batch.block_table
        sharing = batch.gaps, batch.suffixes, batch.members, batch.group_starts, batch.shared_lens
        return _ops.attention.default(q, cache, *pages, *sharing, window, sinks)

    def delta_net(
        self,
        mixed: Tensor,
        gates: Tensor,
        states: Tensor,
        batch: PagedBatch,
        weights: DeltaWeights,
        sizes: DeltaSizes,
        eps: float,
    ) -> Tensor:
        places, keys = (
            (batch.query_starts, batch.kv_lens, batch.state_slots),
            (sizes.key_heads, sizes.key_dim),
        )
        return _ops.delta_net.default(mixed, gates, states, *places, *weights, *keys, eps)

    def two_way_attention(self, qkv: Tensor, starts: Tensor, kv_heads: int, reach: int) -> Tensor:
        return _ops.two_way_attention.default(qkv, starts, kv_heads, reach)

    def penalize(self, logits: Tensor, rows: PenaltyRows, ids: Tensor, terms: Tensor) -> None:
        _ops.penalize.default(logits, rows.of_logits, rows.of_table, rows.lengths, ids, terms)

    def score_floor(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        return _ops.score_floor.default(scores, top_k, top_p)

    def gumbel_argmax(self, scores: Tensor, floor: Tensor, keys: Tensor) -> Tensor:
        return _ops.gumbel_argmax.default(scores, floor, keys)


@contextlib.contextmanager
def torch_on_kernel_threads(cores: int) -> Iterator[None]:
    """Within it, this thread's torch operators use only as many threads as the kernels, which shed
    theirs on a busy machine (csrc/team_size.h). Neither uses more than `cores`."""
    if not _load_operators.cache_info().currsize:  # other kernels are in use
        yield
        return
    _ops.fit_torch.default(cores)
    try:
        yield
    finally:
        _ops.restore_torch.default()


@functools.cache
def _load_operators() -> None:
    """Load the library, and give torch.export the result shapes of a layer's operators."""
    load_library(Path(__file__).parent / "csrc" / "ops.cpp")

    def rope_store(qkv: Tensor, cache: Tensor, *rest: object) -> Tensor:
        kv_heads, head_dim = cache.shape[2] if rest[-1] else 0, head_dim_of(cache)
        return qkv.new_empty(qkv.shape[0], qkv.shape[1] // head_dim - 2 * kv_heads, head_dim)

    def two_way_attention(qkv: Tensor, _: Tensor, kv_heads: int, reach: int) -> Tensor:
        return qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * kv_heads, qkv.shape[2])

    fake = torch.library.register_fake
    for name in ("volery::linear", "volery::gated_linear", "volery::gelu_linear"):
        fake(name, lambda x, weight, width, *_: x.new_empty(x.shape[0], width))
    for name in ("volery::rms_norm", "volery::layer_norm", "volery::experts"):
        fake(name, lambda x, *_: x.new_empty(x.shape))
    fake("volery::two_way_attention", two_way_attention)
    fake("volery::silu_mul", lambda x: x.new_empty(x.shape[0], x.shape[1] // 2))
    fake("volery::rope_store", rope_store)
    fake("volery::attention", lambda q, *_: q.new_empty(q.shape))
