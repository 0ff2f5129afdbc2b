"""The kernels in Triton, for GPUs. Products stay with cuBLAS, and top-p with torch. Internal."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from volery.kernels import triton_attention, triton_kernels
from volery.kernels.reference import Kernels, PagedBatch, has_fp8

_PROGRAMS_TO_FILL = 512  # on an H100, 256 is faster for even lengths, but leaves no slack
_MOST_SPLITS = 32
_ROPE_WARPS = 4

# Rows, keys, warps and stages. 64 rows is what `wgmma` needs. With full batches on an H100, the
# first three are within 6% of the best in a sweep.
_TILES = {
    "decode": (16, 64, 4, 3),
    "shared": (64, 64, 4, 3),
    "prefill": (64, 64, 4, 3),
    "beams": (32, 32, 4, 2),  # a key and a value for each row take registers too
}


class TritonKernels(Kernels):
    name = "triton"
    own_attention = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        """Every launch passes here, so that the same calls can be compiled with no GPU."""
        if torch.compiler.is_exporting():
            kernel = torch.library.wrap_triton(kernel)  # it becomes a node of the graph
        kernel[grid](*args, **options)

    def linear(self, x: Tensor, weight: Tensor, width: int, add: Tensor | None = None) -> Tensor:
        if add is None or add.dim() == 1 or torch.compiler.is_exporting():
            return super().linear(x, weight, width, add)
        return add.addmm_(x, weight.T)  # a new result would start with a copy of the residual

    def logits(self, x: Tensor, weight: Tensor, width: int) -> Tensor:
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return super().logits(x, weight, width)

    def product_fp8(self, x: Tensor, weight: Tensor, x_scales: Tensor, scales: Tensor) -> Tensor:
        if not has_fp8(self.device):
            return super().product_fp8(x, weight, x_scales, scales)
        return torch._scaled_mm(x, weight.T, x_scales, scales.T, out_dtype=torch.bfloat16)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch.compiler.is_exporting():  # the compiler fuses it with its neighbours
            return super().rms_norm(x, weight, eps)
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
        if torch.compiler.is_exporting():
            return super().silu_mul(gate_up)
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
            (qkv.shape[0],),
            *(qkv, q, cache, cache.shape[1], batch.positions, batch.slots, rope),
            qkv if qk_norm is None else qk_norm,  # any pointer will do when it is not read
            EPS=eps,
            NORMED=qk_norm is not None,
            KV_HEADS_PAD=next_power_of_2(kv_heads),
            HEADS_PAD=next_power_of_2(q.shape[1]),
            **_head_sizes(q, cache),
            num_warps=_ROPE_WARPS,
        )
        return q

    def attention(self, q: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        out = torch.empty_like(q)
        plain = batch.gaps is None and batch.suffixes is None
        if plain:
            self._decode(q, out, cache, batch)
        if not plain or q.shape[0] > batch.kv_lens.shape[0]:
            self._prefill(q, out, cache, batch)
        return out

    def _prefill(self, q: Tensor, out: Tensor, cache: Tensor, batch: PagedBatch) -> None:
        sizes, sequences = _head_sizes(q, cache), batch.kv_lens.shape[0]
        tile = self._tile("prefill" if batch.suffixes is None else "beams", sizes)
        # Any pointer will do for what is not read.
        gaps, suffixes = (batch.kv_lens if x is None else x for x in (batch.gaps, batch.suffixes))
        self.launch(
            triton_attention.prefill,
            (q.shape[0] // (tile["ROWS"] // sizes["GROUP"]) + sequences, sizes["KV_HEADS"]),
            *(q, out, cache, cache.shape[1], *batch[2:6], gaps, suffixes),
            *(sequences, suffixes.shape[-1]),
            GAPS=batch.gaps is not None,
            SUFFIXES=batch.suffixes is not None,
            SCALE=_scale(q),
            **sizes,
            **tile,
        )

    def _decode(self, q: Tensor, out: Tensor, cache: Tensor, batch: PagedBatch) -> None:
        sizes, sequences = _head_sizes(q, cache), len(batch.kv_lens)
        kv_heads, shared = sizes["KV_HEADS"], batch.group_starts is not None
        num_parts = own_parts = _splits(sequences * kv_heads)
        if batch.group_starts is not None:
            groups, tile = len(batch.group_starts) - 1, self._tile("shared", sizes)
            tiles = sequences // (tile["ROWS"] // sizes["GROUP"]) + groups
            num_parts += _splits(tiles * kv_heads)
        results = scores = out
        if num_parts > 1:
            scores = q.new_empty(sequences, q.shape[1], num_parts, dtype=torch.float32)
            results = scores.new_empty(*scores.shape, q.shape[2])
        common = q, results, scores, cache, cache.shape[1], batch.query_starts
        tables = batch.table_starts, batch.block_table
        shared_lens = batch.shared_lens if shared else batch.kv_lens
        if shared:
            self.launch(
                triton_attention.shared_prefix,
                (tiles, kv_heads, num_parts - own_parts),
                *(*common, *tables, batch.members, batch.group_starts, shared_lens),
                *(groups, num_parts),
                SCALE=_scale(q),
                **sizes,
                **tile,
            )
        self.launch(
            triton_attention.decode,
            (sequences, kv_heads, own_parts),
            *(*common, batch.kv_lens, *tables, shared_lens, num_parts),
            SHARED=shared,
            PARTS=num_parts > 1,
            SCALE=_scale(q),
            **sizes,
            **self._tile("decode", sizes),
        )
        if num_parts > 1:
            self.launch(
                triton_attention.merge,
                (sequences, q.shape[1]),
                *(results, scores, out, batch.query_starts, shared_lens, own_parts, num_parts),
                SHARED=shared,
                DIM=sizes["DIM"],
                DIM_PAD=sizes["DIM_PAD"],
                TILE=16,
                num_warps=2,
            )

    def _tile(self, kind: str, sizes: dict[str, int]) -> dict[str, int]:
        """Tiles that compile with no spills for sm_80 and sm_90."""
        rows, keys, warps, stages = _TILES[kind]
        if self.dtype == torch.float32:  # exact products use no tensor cores, and more registers
            rows, keys, warps, stages = 16, 16, 8, 2
        elif rows >= 64 and sizes["DIM_PAD"] > 64 and not self.hopper:
            keys = 32  # without `wgmma`, the keys pass through registers
        rows = max(rows, next_power_of_2(sizes["GROUP"]))
        return {"ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": stages}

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


def _splits(programs: int) -> int:
    return max(1, min(_PROGRAMS_TO_FILL // programs, _MOST_SPLITS))
