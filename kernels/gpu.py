"""The kernels in Triton, for GPUs. Products stay with cuBLAS, and top-p with torch. Internal."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from volery.kernels import triton_attention, triton_kernels
from volery.kernels.reference import Kernels, PagedBatch, has_fp8

_PROGRAMS_TO_FILL = 512  # a few for each multiprocessor of a large GPU
_MOST_SPLITS = 16


class TritonKernels(Kernels):
    name = "triton"

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        """Every launch passes here, so that the same calls can be compiled with no GPU."""
        if torch.compiler.is_exporting():
            kernel = torch.library.wrap_triton(kernel)  # it becomes a node of the graph
        kernel[grid](*args, **options)

    def product_fp8(self, x: Tensor, weight: Tensor, x_scales: Tensor, scales: Tensor) -> Tensor:
        if not has_fp8(self.device):
            return super().product_fp8(x, weight, x_scales, scales)
        return torch._scaled_mm(x, weight.T, x_scales, scales.T, out_dtype=torch.bfloat16)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        size, out = x.shape[-1], torch.empty_like(x)
        self.launch(
            triton_kernels.rms_norm,
            (x.numel() // size,),
            *(x, weight, out, eps),
            SIZE=size,
            SIZE_PAD=next_power_of_2(size),
            num_warps=4 if size <= 2048 else 8,
        )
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
    ) -> Tensor:
        kv_heads, dim = cache.shape[2], cache.shape[4]
        q = qkv.new_empty(qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads, dim)
        self.launch(
            triton_kernels.rope_store,
            (qkv.shape[0], kv_heads),
            *(qkv, q, cache, cache.shape[1], batch.positions, batch.slots, rope),
            *(qkv if qk_norm is None else qk_norm, eps),  # any pointer will do when it is not read
            NORMED=qk_norm is not None,
            GROUP_PAD=next_power_of_2(q.shape[1] // kv_heads),
            **_head_sizes(q, cache),
            num_warps=1,
        )
        return q

    def attention(self, q: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        out, sizes = torch.empty_like(q), _head_sizes(q, cache)
        tokens, sequences, group = q.shape[0], batch.kv_lens.shape[0], sizes["GROUP"]
        gaps, suffixes = batch.gaps is not None, batch.suffixes is not None
        parts = self._shared_prefixes(q, cache, batch)
        # Any pointer will do for what is not read.
        optional = batch.gaps, batch.suffixes, batch.shared_lens, *(parts or (None, None))
        lists = [batch.kv_lens if x is None else x for x in optional]
        counts = sequences, lists[1].shape[-1], lists[-1].shape[-1]
        for decode in [False] if gaps or suffixes else [True] + [False] * (tokens > sequences):
            tile = _attention_tile(decode, suffixes, group, sizes["DIM_PAD"], q.dtype)
            tiles = sequences if decode else tokens // (tile["ROWS"] // group) + sequences
            self.launch(
                triton_attention.attention,
                (tiles, sizes["KV_HEADS"]),
                *(q, out, cache, cache.shape[1], *batch[2:6], *lists, *counts),
                DECODE=decode,
                GAPS=gaps,
                SUFFIXES=suffixes,
                SHARED=decode and parts is not None,
                SCALE=_scale(q),
                **sizes,
                **tile,
            )
        return out

    def _shared_prefixes(
        self, q: Tensor, cache: Tensor, batch: PagedBatch
    ) -> tuple[Tensor, Tensor] | None:
        """Each member's results and log-sum-exps over the splits of its group's prefix."""
        if batch.members is None or batch.group_starts is None:
            return None
        sizes, groups = _head_sizes(q, cache), len(batch.group_starts) - 1
        tile = _attention_tile(False, False, sizes["GROUP"], sizes["DIM_PAD"], q.dtype)
        tiles = len(batch.members) // (tile["ROWS"] // sizes["GROUP"]) + groups
        splits = min(cdiv(_PROGRAMS_TO_FILL, tiles * sizes["KV_HEADS"]), _MOST_SPLITS)
        scores = q.new_empty(len(batch.kv_lens), q.shape[1], splits, dtype=torch.float32)
        parts = scores.new_empty(*scores.shape, q.shape[2])
        self.launch(
            triton_attention.shared_prefix,
            (tiles, sizes["KV_HEADS"], splits),
            *(q, parts, scores, cache, cache.shape[1], batch.query_starts, batch.table_starts),
            *(batch.block_table, batch.members, batch.group_starts, batch.shared_lens, groups),
            SCALE=_scale(q),
            **sizes,
            **tile,
        )
        return parts, scores

    def gumbel_argmax(self, scores: Tensor, floor: Tensor, keys: Tensor) -> Tensor:
        (rows, size), tile = scores.shape, 2048
        grid = (rows, cdiv(size, tile))
        best_scores, best_ids = scores.new_empty(grid), keys.new_empty(grid)
        self.launch(
            triton_kernels.gumbel_argmax,
            grid,
            *(scores, floor, keys, best_scores, best_ids),
            SIZE=size,
            TILE=tile,
        )
        return best_ids.gather(1, best_scores.argmax(1, keepdim=True))[:, 0]


def _scale(q: Tensor) -> float:
    return math.log2(math.e) / math.sqrt(q.shape[2])


def _head_sizes(q: Tensor, cache: Tensor) -> dict[str, int]:
    _, _, kv_heads, block_size, dim = cache.shape
    return {
        "KV_HEADS": kv_heads,
        "GROUP": q.shape[1] // kv_heads,
        "DIM": dim,
        "DIM_PAD": max(16, next_power_of_2(dim)),
        "BLOCK": block_size,
    }


def _attention_tile(
    decode: bool, beams: bool, group: int, dim: int, dtype: torch.dtype
) -> dict[str, int]:
    """Tiles that compile with no spills for sm_80 and sm_90. 64 rows is what `wgmma` needs."""
    if dtype == torch.float32:  # exact products use no tensor cores, and more registers
        rows, keys, warps = 16, 16, 8
    elif beams:  # a key and a value for each row take registers too
        rows, keys, warps = 32, 32, 4
    else:
        rows, keys, warps = (16, 64, 4) if decode else (64, 64 if dim <= 64 else 32, 4)
    rows = max(rows, next_power_of_2(group))
    return {"ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": 2}
