"""The kernel interface, written out in plain torch. Internal.

`Kernels` is both the contract and the oracle: the C++ and Triton forms subclass it and are checked
against it. It runs on any device, and is what a worker falls back to.
"""

from typing import overload

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.int8_kv import codes_and_scales, head_dim_of, to_int8
from volery.kernels.interface import (
    DeltaSizes,
    DeltaWeights,
    ExpertWeights,
    Fp8,
    Lora,
    PagedBatch,
    PenaltyRows,
    Routing,
)
from volery.kernels.quantised import Format, Quantised, Weight, WeightKind
from volery.kernels.reference import attention, delta_net, experts


class Kernels:
    """The tensor operations of a model.

    A KV cache is one layer's [2, blocks, kv_heads, block_size, head_dim] tensor: keys, then values.
    On a CPU it may be float16, whatever the type of the arithmetic; int8_kv.py has its 8-bit form.
    Its first two dimensions may be strided, as when several layers share a page; then the values
    still follow the last block's keys.
    """

    name = "torch"
    own_attention = False  # the reference's needs much memory; it and its like read on the host
    int8_format: Format = "int8"  # for a matrix that is quantised at load

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations
        self.weight_kinds: set[WeightKind] = set()  # of the quantised weights that it has packed

    def for_few_rows(self) -> "Kernels":
        """For a graph that is compiled for any number of rows, and will be given few."""
        return self

    def __repr__(self) -> str:
        return f"{self.name} kernels in {self.dtype} on {self.device.type}"

    @overload
    def pack(self, weight: Tensor) -> Tensor: ...
    @overload
    def pack(self, weight: Quantised) -> Weight: ...
    def pack(self, weight: Weight) -> Weight:
        """Put an [out, in] matrix, or a stack of them, in the form that products take."""
        if isinstance(weight, Quantised):
            self.weight_kinds.add(weight.kind)
            return weight.map(lambda x: x.to(self.device, copy=True).contiguous())
        return weight.to(self.device, self.dtype, copy=True).contiguous()

    def embed(self, ids: Tensor, weight: Tensor) -> Tensor:
        """Rows `ids` of a packed matrix, so that tied embeddings are stored once."""
        return F.embedding(ids, weight)

    def linear(self, x: Tensor, weight: Weight, width: int, add: Tensor | None = None) -> Tensor:
        """x @ weight.T + add: [T, in] -> [T, width].

        `add` is a bias, or a [T, width] residual, which may be overwritten.
        """
        if isinstance(weight, Quantised):
            return self.quantised_linear(x, weight, add)
        return x @ weight.T if add is None else torch.addmm(add, x, weight.T)

    def quantised_linear(self, x: Tensor, weight: Quantised, add: Tensor | None) -> Tensor:
        product = x @ weight.widened().to(x.dtype).T
        return product if add is None else product + add

    def rounds_x(self, kind: WeightKind) -> bool:
        """Whether its products with such weights first round their input to 8 bits."""
        return False

    def logits(self, x: Tensor, weight: Weight, width: int) -> Tensor:
        """`linear` with a float32 result."""
        return self.linear(x, weight, width).float()

    def gated_linear(self, x: Tensor, weight: Weight, width: int, bias: Tensor | None) -> Tensor:
        """The MLP's first half: [T, in] -> [T, width]. `weight` has the gate rows, then the up.

        `bias` may also have a row for each token.
        """
        return self.silu_mul(self.linear(x, weight, 2 * width, bias))

    def gelu_linear(
        self, x: Tensor, weight: Weight, width: int, bias: Tensor | None, gated: bool, tanh: bool
    ) -> Tensor:
        """`gated_linear` with GELU. If not `gated`, there are no up rows to multiply by."""
        return self.gelu(self.linear(x, weight, 2 * width if gated else width, bias), gated, tanh)

    def lora(self, x: Tensor, slots: Tensor, weights: Lora, add: Tensor | None) -> Tensor:
        """What each token's adapter adds to a product, plus `add` as in `linear`: [T, width].

        `slots` is int32 [T], with -1 for a token that has none.
        """
        total = x.new_zeros(len(x), weights.up.shape[2], dtype=torch.float32)
        places = torch.arange(weights.up.shape[1], device=x.device)[:, None]
        for slot, (downs, ups, ranks) in enumerate(
            zip(weights.down, weights.up, weights.ranks, strict=True)
        ):
            parts = zip(downs, ups.split(weights.widths, 1), ranks, strict=True)
            deltas = [
                x @ down.where(places < rank, 0).T @ up.where(places < rank, 0)
                for down, up, rank in parts
            ]
            total += torch.cat(deltas, 1).where(slots[:, None] == slot, 0)
        return (total if add is None else total + add).to(x.dtype)

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, routing: Routing
    ) -> Tensor:
        """A mixture of experts: [T, hidden] -> [T, hidden]. `scores` are the router's, [T, E]."""
        return experts.mix(x, scores, weights, routing)

    def to_fp8(self, x: Tensor) -> Fp8:
        return to_fp8(x)

    def rms_norm_fp8(self, x: Tensor, weight: Tensor, eps: float) -> Fp8:
        return to_fp8(self.rms_norm(x, weight, eps))

    def silu_mul_fp8(self, gate_up: Tensor) -> Fp8:
        return to_fp8(self.silu_mul(gate_up))

    def linear_fp8(self, x: Fp8, weight: Fp8, add: Tensor | None) -> Tensor:
        """`linear` as FP8 tensor cores compute it: exact products, summed and then scaled."""
        product = x.values.float() @ weight.values.float().T * x.scales * weight.scales.T
        return product.to(self.dtype) if add is None else product.to(self.dtype) + add

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last dimension in float32, then scale it by `weight`."""
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed * weight).to(x.dtype)

    def layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        """LayerNorm of the [T, hidden] sum of x and any residual, in float32."""
        wide = x.float() if residual is None else x.float() + residual
        shift = None if bias is None else bias.float()
        return F.layer_norm(wide, weight.shape, weight.float(), shift, eps).to(x.dtype)

    def gelu(self, x: Tensor, gated: bool, tanh: bool) -> Tensor:
        """With erf, or its approximation. If `gated`, it is `silu_mul` with another function."""
        form = "tanh" if tanh else "none"
        if not gated:
            return F.gelu(x, approximate=form)
        gate, up = x.chunk(2, dim=-1)
        return F.gelu(gate, approximate=form) * up

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """The gated activation: [T, 2 * I] -> [T, I]."""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def keys(self, cache: Tensor) -> Tensor:
        """The keys as a [blocks, kv_heads, block_size, head_dim] view, however they are stored."""
        return cache[0]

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
        """Rotate q and k, write k and v to their slots, and return q as [T, heads, head_dim].

        qkv is [T, (heads + 2 * kv_heads) * head_dim], or q alone if it `stores` nothing. rope is
        float32 [positions, n]: cosines, then sines, for each head's first n dimensions. qk_norm is
        [2, head_dim]: RMSNorm weights for each q and k head. A third row is for v.
        """
        (kv_heads, block_size), head_dim = cache.shape[2:4], head_dim_of(cache)
        own = kv_heads * stores
        heads = qkv.shape[1] // head_dim - 2 * own
        parts = list(qkv.unflatten(1, (-1, head_dim)).split([heads, own, own], dim=1))
        for i, weight in enumerate(() if qk_norm is None else qk_norm):
            parts[i] = Kernels.rms_norm(self, parts[i], weight, eps)
        (q, k, v), turns = parts, rope[batch.positions]
        if stores:
            blocks, offsets = batch.slots // block_size, batch.slots % block_size
            both = torch.stack([rotate(k, turns), v], dim=1)
            if cache.dtype == torch.int8:
                for part, fresh in zip(codes_and_scales(cache), to_int8(both), strict=True):
                    part[:, blocks, :, offsets] = fresh
            else:
                cache[:, blocks, :, offsets] = both.to(cache.dtype)
        return rotate(q, turns)

    def plan_attention(self, batch: PagedBatch, kv_heads: int) -> PagedBatch:
        """Work out once what `attention` would otherwise work out in every layer."""
        return batch

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention with grouped heads: [T, heads, head_dim] -> the same shape.

        With a `window`, a token sees only so many keys, its own among them, and the batch has no
        gaps, suffixes or groups. `sinks` is [heads]: one more score in each softmax, whose value is
        zero. Slots past a sequence's end may hold anything, NaN included. An 8-bit cache takes no
        suffixes.
        """
        return attention.paged(q, cache, batch, window, sinks)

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
        """Gated DeltaNet between its two products: [T, q, k, v and z] -> [T, value_width].

        gates is [T, b and a]. states is float32 [slots, state_floats], whose rows may be strided.
        Each sequence's row is brought up to date, in a layout of the kernel's own. One that starts
        here ignores its row.
        """
        return delta_net.mix(mixed, gates, states, batch, weights, sizes, eps)

    def two_way_attention(self, qkv: Tensor, starts: Tensor, kv_heads: int, reach: int) -> Tensor:
        """An encoder's attention, with no cache: [T, heads + 2 * kv_heads, head_dim] -> [T, heads,
        head_dim].

        Sequence s has the tokens starts[s] : starts[s + 1], which may be none. A token sees those
        of its sequence that are at most `reach` away, or all if that is 0. Tokens after the last
        sequence's may hold anything, and so may their results.
        """
        return attention.two_way(qkv, starts, kv_heads, reach)

    def penalize(self, logits: Tensor, rows: PenaltyRows, ids: Tensor, terms: Tensor) -> None:
        """Lower some of the float32 [R, V] logits by a factor, and then shift them, in place.

        ids is int32 [table rows, entries], with no id twice among a row's entries in use. terms is
        float32 [table rows, entries, 2]: each one's factor, and its shift.
        """
        places = torch.arange(rows.longest, device=logits.device)
        entries = rows.of_table[:, None], torch.where(places < rows.lengths[:, None], places, 0)
        at, (factors, shifts) = (rows.of_logits[:, None], ids[entries]), terms[entries].unbind(2)
        scores = logits[at]
        logits[at] = torch.where(scores > 0, scores / factors, scores * factors) + shifts

    def score_floor(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        """The lowest score in each row that top-k, then top-p, keeps. Equal scores stay together.

        scores is float32 [R, V]; top_k is int32 [R], in 1..V; top_p is float32 [R], in (0, 1].
        """
        ranked = scores.sort(dim=-1, descending=True).values
        kth = ranked.gather(1, top_k[:, None].long() - 1)
        probs = ranked.masked_fill(ranked < kth, -torch.inf).softmax(-1)
        kept = (probs.cumsum(-1) - probs < top_p[:, None]).sum(-1, keepdim=True).clamp(min=1)
        nucleus = torch.maximum(ranked.gather(1, kept - 1), kth)
        return torch.where(top_p[:, None] < 1, nucleus, kth)[:, 0]

    def gumbel_argmax(self, scores: Tensor, floor: Tensor, keys: Tensor) -> Tensor:
        """Draw one id a row from softmax(scores), among the scores at or above the row's floor.

        The noise depends on the row's int64 key and the token id alone, so a draw does not depend
        on the batch, and rounding in the scores changes it only at a near tie.
        """
        ids = torch.arange(scores.shape[1], device=scores.device)
        bits = _mix(_mix(ids ^ (keys[:, None] & _LOW)) ^ ((keys[:, None] >> 32) & _LOW))
        # Small values make large noise, and floats are densest there.
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
        noisy = scores - torch.log(-torch.log1p(-uniform))
        return noisy.masked_fill(scores < floor[:, None], -torch.inf).argmax(-1)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """RoPE of [T, heads, head_dim]. `turns` has each token's row of the table."""
    half = turns.shape[1] // 2
    cos, sin = turns[:, None].chunk(2, dim=-1)
    low, high, rest = x.split([half, half, x.shape[2] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)


def has_fp8(device: torch.device) -> bool:
    """Whether the device multiplies E4M3 in hardware: Ada, Hopper and later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def to_fp8(x: Tensor) -> Fp8:
    wide, top = x.float(), torch.finfo(torch.float8_e4m3fn).max
    scales = wide.abs().amax(1, keepdim=True).clamp(min=1e-12) / top
    return Fp8((wide / scales).clamp(-top, top).to(torch.float8_e4m3fn), scales)


_LOW = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in int64 arithmetic."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW
    return x ^ (x >> 16)
