"""The kernels in Triton, for GPUs. Plain products stay with cuBLAS."""

import copy
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from volery.kernels.gpu import (
    triton_delta_net,
    triton_experts,
    triton_kernels,
    triton_lora,
    triton_quantised,
    triton_sampling,
)
from volery.kernels.gpu.attention import Attention, head_sizes, plan_decode, two_way_attention
from volery.kernels.int8_kv import head_dim_of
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
from volery.kernels.quantised import Quantised, Weight, WeightKind
from volery.kernels.reference import Kernels, has_fp8

LEAST_FUSED_ROWS = 512  # fewer make too few tiles of the fused gated product to fill a GPU
LEAST_SEARCHED_ROWS = 16  # a search has one program a row, while a sort fills the GPU with any
_FEW_ROWS = 32  # up to so many, the reading of quantised weights is all that counts
_ROPE_WARPS = 4

# `addmm_` in a form that AOTInductor leaves in place. The pipelines' runtime.cpp implements it.
torch.library.define("volery_gpu::add_product", "(Tensor(a!) sums, Tensor x, Tensor weight) -> ()")
torch.library.register_fake("volery_gpu::add_product", lambda *_: None)


class TritonKernels(Kernels):
    name = "triton"
    own_attention = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        self.multiplies_fp8, self.few_rows = has_fp8(device), False
        self.fuses_gate = dtype != torch.float32  # unless select.py finds cuBLAS faster

    def __repr__(self) -> str:
        fused = ", with the fused gated product" if self.fuses_gate else ""
        return super().__repr__() + fused + (", for few rows" if self.few_rows else "")

    def for_few_rows(self) -> "TritonKernels":
        kernels = copy.copy(self)
        kernels.fuses_gate, kernels.few_rows = False, True
        return kernels

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        """Every launch passes here, so that the same calls can be compiled with no GPU."""
        if torch.compiler.is_exporting():
            kernel = torch.library.wrap_triton(kernel)  # it becomes a node of the graph
        kernel[grid](*args, **options)

    def linear(self, x: Tensor, weight: Weight, width: int, add: Tensor | None = None) -> Tensor:
        if isinstance(weight, Quantised) or add is None or add.dim() == 1:
            return super().linear(x, weight, width, add)
        if torch.compiler.is_exporting():
            torch.ops.volery_gpu.add_product(add, x, weight)
            return add
        return add.addmm_(x, weight.T)  # a new result would start with a copy of the residual

    def rounds_x(self, kind: WeightKind) -> bool:
        fits = kind.format == "fp8" and kind.group in (0, triton_quantised.FP8_BLOCK)
        return fits and self.multiplies_fp8 and self.dtype != torch.float32

    def quantised_linear(self, x: Tensor, weight: Quantised, add: Tensor | None) -> Tensor:
        few = self.few_rows if torch.compiler.is_exporting() else x.shape[0] <= _FEW_ROWS
        rounds = self.rounds_x(weight.kind)
        if rounds and weight.kind.group:
            blocks = self.to_fp8(x.view(-1, triton_quantised.FP8_BLOCK))
            return triton_quantised.block_fp8(self.launch, x, blocks, weight, add, few)
        if rounds and not any(size % 16 for size in weight.shape):
            by_row = Fp8(weight.codes.view(torch.float8_e4m3fn), weight.scales.float())
            return self.linear_fp8(self.to_fp8(x), by_row, add)
        return triton_quantised.weights_alone(self.launch, x, weight, add, few)

    def logits(self, x: Tensor, weight: Weight, width: int) -> Tensor:
        if isinstance(weight, Tensor) and x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return super().logits(x, weight, width)

    def gated_linear(self, x: Tensor, weight: Weight, width: int, bias: Tensor | None) -> Tensor:
        tokens, depth = x.shape
        many = torch.compiler.is_exporting() or tokens >= LEAST_FUSED_ROWS
        if isinstance(weight, Quantised) or not (self.fuses_gate and many and bias is None):
            return super().gated_linear(x, weight, width, bias)
        out, rows, columns = x.new_empty(tokens, width), 128, 128 if self.hopper else 64
        self.launch(
            triton_kernels.gated_linear,
            ((tokens + rows - 1) // rows * cdiv(width, columns),),
            *(x, weight, out, tokens),
            DEPTH=depth,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            STEP=64,
            num_warps=8,
            num_stages=4 if self.hopper else 3,
        )
        return out

    def lora(self, x: Tensor, slots: Tensor, weights: Lora, add: Tensor | None) -> Tensor:
        return triton_lora.lora(self.launch, x, slots, weights, add)

    def to_fp8(self, x: Tensor) -> Fp8:
        return self._quantise(triton_kernels.to_fp8, x.shape[1], x)

    def rms_norm_fp8(self, x: Tensor, weight: Tensor, eps: float) -> Fp8:
        return self._quantise(triton_kernels.rms_norm_fp8, x.shape[1], x, weight, EPS=eps)

    def silu_mul_fp8(self, gate_up: Tensor) -> Fp8:
        return self._quantise(triton_kernels.silu_mul_fp8, gate_up.shape[1] // 2, gate_up)

    def _quantise(self, kernel: Any, size: int, x: Tensor, *more: Tensor, **settings: float) -> Fp8:
        tokens = x.shape[0]
        values = x.new_empty(tokens, size, dtype=torch.float8_e4m3fn)
        out = Fp8(values, x.new_empty(tokens, 1, dtype=torch.float32))
        self.launch(kernel, (tokens,), x, *more, *out, **settings, **_whole_row(size))
        return out

    def linear_fp8(self, x: Fp8, weight: Fp8, add: Tensor | None) -> Tensor:
        if not has_fp8(self.device):
            return super().linear_fp8(x, weight, add)
        product = torch._scaled_mm(
            *(x.values, weight.values.T, x.scales, weight.scales.T),
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        ).to(self.dtype)
        return product if add is None else product + add

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        size, out = x.shape[-1], torch.empty_like(x)
        grid = (x.numel() // size,)
        self.launch(triton_kernels.rms_norm, grid, x, weight, out, EPS=eps, **_whole_row(size))
        return out

    def layer_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        out = torch.empty_like(x)
        self.launch(
            triton_kernels.layer_norm,
            (x.shape[0],),
            *(x, x if residual is None else residual, weight, weight if bias is None else bias),
            out,
            RESIDUAL=residual is not None,
            BIAS=bias is not None,
            EPS=eps,
            **_whole_row(x.shape[1]),
        )
        return out

    def gelu(self, x: Tensor, gated: bool, tanh: bool) -> Tensor:
        tokens, size, tile = x.shape[0], x.shape[1] // (2 if gated else 1), 1024
        out, grid = x.new_empty(tokens, size), (tokens, cdiv(size, tile))
        self.launch(triton_kernels.gelu, grid, x, out, GATED=gated, TANH=tanh, SIZE=size, TILE=tile)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        tokens, size, tile = gate_up.shape[0], gate_up.shape[1] // 2, 1024
        out = gate_up.new_empty(tokens, size)
        grid = (tokens, cdiv(size, tile))
        self.launch(triton_kernels.silu_mul, grid, gate_up, out, SIZE=size, TILE=tile)
        return out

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
        kv_heads, dim = cache.shape[2], head_dim_of(cache)
        if stores and cache.dtype == torch.int8:  # by way of a cache with a block for each token
            fresh = qkv.new_empty(2, len(qkv), kv_heads, 1, dim)
            own = batch._replace(slots=torch.arange(len(qkv), dtype=torch.int32, device=qkv.device))
            q = TritonKernels.rope_store(self, qkv, fresh, own, rope, qk_norm, eps)
            sizes = {key: x for key, x in head_sizes(q, cache).items() if key != "GROUP"}
            self.launch(
                triton_kernels.store_int8,
                (len(qkv), 2),
                *(fresh, cache, cache.shape[1], batch.slots),
                KV_HEADS_PAD=next_power_of_2(kv_heads),
                **sizes,
            )
            return q
        q = qkv.new_empty(qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads * stores, dim)
        self.launch(
            triton_kernels.rope_store,
            (qkv.shape[0],),
            *(qkv, q, cache, cache.shape[1], batch.positions, batch.slots, rope),
            qkv if qk_norm is None else qk_norm,  # any pointer will do when it is not read
            EPS=eps,
            NORMS=0 if qk_norm is None else qk_norm.shape[0],
            STORES=int(stores),
            ROTARY=rope.shape[1],
            KV_HEADS_PAD=next_power_of_2(kv_heads),
            HEADS_PAD=next_power_of_2(q.shape[1]),
            **head_sizes(q, cache),
            num_warps=_ROPE_WARPS if q.shape[1] * dim <= 4096 else 2 * _ROPE_WARPS,
            maxnreg=128,  # left to itself, ptxas may spill to reach a rounder count
        )
        return q

    def plan_attention(self, batch: PagedBatch, kv_heads: int) -> PagedBatch:
        return batch._replace(plan=plan_decode(batch, kv_heads))

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return Attention(self.launch, self.hopper, q, cache, batch, window, sinks).run()

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, routing: Routing
    ) -> Tensor:
        return triton_experts.mix(self.launch, x, scores, weights, routing)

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
        return triton_delta_net.mix(self.launch, mixed, gates, states, batch, weights, sizes, eps)

    def two_way_attention(self, qkv: Tensor, starts: Tensor, kv_heads: int, reach: int) -> Tensor:
        return two_way_attention(self.launch, self.hopper, qkv, starts, kv_heads, reach)

    def penalize(self, logits: Tensor, rows: PenaltyRows, ids: Tensor, terms: Tensor) -> None:
        tile = 512
        self.launch(
            triton_sampling.penalize,
            (len(rows.lengths), cdiv(rows.longest, tile)),
            *(logits, rows.of_logits, rows.of_table, rows.lengths, ids, terms, ids.shape[1]),
            SIZE=logits.shape[1],
            TILE=tile,
        )

    def score_floor(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        rows, size = scores.shape
        if rows < LEAST_SEARCHED_ROWS:
            return super().score_floor(scores, top_k, top_p)
        out = scores.new_empty(rows)
        self.launch(
            triton_sampling.score_floor,
            (rows,),
            *(scores, top_k, top_p, out),
            SIZE=size,
            TILE=1024,
            num_warps=8,
        )
        return out

    def gumbel_argmax(self, scores: Tensor, floor: Tensor, keys: Tensor) -> Tensor:
        (rows, size), tile = scores.shape, 2048
        grid = (rows, cdiv(size, tile))
        best_scores, best_ids = scores.new_empty(grid), keys.new_empty(grid)
        self.launch(
            triton_sampling.gumbel_argmax,
            grid,
            *(scores, floor, keys, best_scores, best_ids),
            SIZE=size,
            TILE=tile,
        )
        return best_ids.gather(1, best_scores.argmax(1, keepdim=True))[:, 0]


def _whole_row(size: int) -> dict[str, int]:
    """The settings of a kernel that holds a row in registers."""
    padded = next_power_of_2(size)
    return {"SIZE": size, "SIZE_PAD": padded, "num_warps": min(max(4, padded // 512), 16)}
