"""Launches the kernels of triton_attention.py, with tiles that suit the GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2

from volery.kernels.gpu import triton_attention
from volery.kernels.int8_kv import head_dim_of
from volery.kernels.interface import PagedBatch

_PROGRAMS_TO_FILL = 512  # on an H100, 256 is faster for even lengths, but leaves no slack
_BEAM_PROGRAMS = 256  # fewer, as every split adds a part for each of hundreds of beams
_LEAST_SHARED_SPLITS, _MOST_SHARED_SPLITS = 8, 32  # a padded step has fewer tiles than it seems to
_LEAST_PART_KEYS = 64

# Rows, keys, warps and stages. 64 rows is what `wgmma` needs. With full batches on an H100, these
# are within 6% of the best in a sweep.
_TILES = {"decode": (16, 64, 4, 3), "shared": (64, 64, 4, 3), "prefill": (64, 64, 4, 3)}


class DecodePlan(NamedTuple):
    """How the one-token sequences' own keys are cut into parts. The others have no parts."""

    part_starts: Tensor  # [S + 1]
    part_owners: Tensor  # each part's sequence, and then S


class _Parts(NamedTuple):
    results: Tensor  # [parts, heads, head_dim], flat
    scores: Tensor  # [parts, heads], flat


def plan_decode(batch: PagedBatch, kv_heads: int) -> DecodePlan:
    """No part is longer than an even share of all the keys, so no sequence holds a layer up.

    Lengths stay on the device. The number of programs depends on the number of sequences alone.
    """
    keys = batch.kv_lens if batch.shared_lens is None else batch.kv_lens - batch.shared_lens
    keys = keys * (batch.query_starts.diff() == 1)
    shares = max(1, _PROGRAMS_TO_FILL // kv_heads)
    share = (keys.sum() // shares + 1).clamp(min=_LEAST_PART_KEYS)
    ends = (-(-keys // share)).cumsum(0, dtype=torch.int32)
    parts = torch.arange(len(keys) + shares, dtype=torch.int32, device=keys.device)
    owners = torch.searchsorted(ends, parts, right=True, out_int32=True)
    return DecodePlan(F.pad(ends, (1, 0)), owners)


def head_sizes(q: Tensor, cache: Tensor) -> dict[str, int]:
    (kv_heads, block_size), dim = cache.shape[2:4], head_dim_of(cache)
    return {
        "KV_HEADS": kv_heads,
        "GROUP": q.shape[1] // kv_heads,
        "DIM": dim,
        "DIM_PAD": max(16, next_power_of_2(dim)),
        "BLOCK": block_size,
        "PAGE": cache.stride(1),
    }


class Attention:
    """One layer's launches."""

    def __init__(
        self,
        launch: Callable[..., None],
        hopper: bool,
        q: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        window: int,
        sinks: Tensor | None,
    ) -> None:
        self._window, self._has_sinks = window, sinks is not None
        self._sinks = q if sinks is None else sinks  # any pointer will do for what is not read
        self._launch, self._hopper = launch, hopper
        self._q, self._batch, self._out = q, batch, torch.empty_like(q)
        self._cache = cache, cache.shape[1]
        self._sizes = head_sizes(q, cache)
        self._scale = math.log2(math.e) / math.sqrt(q.shape[2])

    def run(self) -> Tensor:
        batch = self._batch
        if batch.suffixes is not None:
            self._beams(batch.suffixes)
        elif batch.gaps is not None:
            self._prefill()
        else:
            self._decode()
            if self._q.shape[0] > batch.kv_lens.shape[0]:
                self._prefill()
        return self._out

    def _prefill(self) -> None:
        b, tile = self._batch, self._tile("prefill")
        sequences = b.kv_lens.shape[0]
        self._launch(
            triton_attention.prefill,
            (self._tiles(self._q.shape[0], sequences, tile), self._sizes["KV_HEADS"]),
            *(self._q, self._out, *self._cache, b.query_starts, b.kv_lens),
            *(b.table_starts, b.block_table),
            b.kv_lens if b.gaps is None else b.gaps,
            *(sequences, self._sinks),
            SINKS=self._has_sinks,
            WINDOW=self._window,
            GAPS=b.gaps is not None,
            SCALE=self._scale,
            **self._sizes,
            **tile,
        )

    def _decode(self) -> None:
        b, kv_heads = self._batch, self._sizes["KV_HEADS"]
        plan, sequences = DecodePlan(*b.plan or plan_decode(b, kv_heads)), len(b.kv_lens)
        shared = own = self._new_parts(len(plan.part_owners))
        shared_lens, shared_splits = b.kv_lens, 0
        if b.members is not None and b.group_starts is not None and b.shared_lens is not None:
            shared_lens = b.shared_lens
            shared, shared_splits = self._shared_prefix(b.members, b.group_starts, shared_lens)
        self._launch(
            triton_attention.decode,
            (len(plan.part_owners), kv_heads),
            *(self._q, self._out, *own, *self._cache, b.query_starts, b.kv_lens),
            *(b.table_starts, b.block_table, shared_lens, *plan, sequences, self._sinks),
            SINKS=self._has_sinks,
            WINDOW=self._window,
            SHARED=shared is not own,
            SCALE=self._scale,
            **self._sizes,
            **self._tile("decode"),
        )
        self._launch(
            triton_attention.merge,
            (sequences, self._q.shape[1]),
            *(self._out, *own, *shared, b.query_starts, plan.part_starts, shared_lens),
            *(shared_splits, self._sinks),
            SINKS=self._has_sinks,
            SHARED=shared is not own,
            DIM=self._sizes["DIM"],
            DIM_PAD=self._sizes["DIM_PAD"],
            TILE=16,
            num_warps=2,
        )

    def _beams(self, suffixes: Tensor) -> None:
        parts, splits = self._shared_prefix(None, self._batch.query_starts, self._batch.kv_lens)
        self._launch(
            triton_attention.merge_beams,
            (self._q.shape[0], self._q.shape[1]),
            *(self._q, self._out, *parts, *self._cache, suffixes, splits, suffixes.shape[1]),
            self._sinks,
            SINKS=self._has_sinks,
            SCALE=self._scale,
            **self._sizes,
            TILE=4,
            num_warps=max(1, self._sizes["DIM_PAD"] // 256),
        )

    def _shared_prefix(
        self, members: Tensor | None, group_starts: Tensor, shared_lens: Tensor
    ) -> tuple[_Parts, int]:
        """The members' parts, and how many each has. With no `members`, they are the beams."""
        b, tile, kv_heads = self._batch, self._tile("shared"), self._sizes["KV_HEADS"]
        count, groups = (
            (self._q if members is None else members).shape[0],
            group_starts.shape[0] - 1,
        )
        tiles = self._tiles(count, groups, tile)
        programs = _BEAM_PROGRAMS if members is None else _PROGRAMS_TO_FILL
        least = 1 if members is None else _LEAST_SHARED_SPLITS
        splits = torch.sym_max(
            least, torch.sym_min(programs // (tiles * kv_heads), _MOST_SHARED_SPLITS)
        )
        parts = self._new_parts((self._q if members is None else b.kv_lens).shape[0] * splits)
        self._launch(
            triton_attention.shared_prefix,
            (tiles, kv_heads, splits),
            *(self._q, *parts, *self._cache, b.query_starts, b.table_starts, b.block_table),
            *(group_starts if members is None else members, group_starts, shared_lens, groups),
            BEAMS=members is None,
            SCALE=self._scale,
            **self._sizes,
            **tile,
        )
        return parts, splits

    def _new_parts(self, count: int) -> _Parts:
        _, heads, dim = self._q.shape
        sizes = count * heads * dim, count * heads
        return _Parts(*(self._q.new_empty(size, dtype=torch.float32) for size in sizes))

    def _tiles(self, tokens: int, runs: int, tile: dict[str, int]) -> int:
        """Enough for so many tokens, if each of their runs starts a tile of its own."""
        return tokens // (tile["ROWS"] // self._sizes["GROUP"]) + runs

    def _tile(self, kind: str) -> dict[str, int]:
        tile = _tile(kind, self._q, self._hopper)
        return tile | {"ROWS": max(tile["ROWS"], next_power_of_2(self._sizes["GROUP"]))}


def two_way_attention(
    launch: Callable[..., None],
    hopper: bool,
    qkv: Tensor,
    starts: Tensor,
    kv_heads: int,
    reach: int,
) -> Tensor:
    tokens, heads, dim = qkv.shape[0], qkv.shape[1] - 2 * kv_heads, qkv.shape[2]
    out, sequences = qkv.new_empty(tokens, heads, dim), starts.shape[0] - 1
    tile = _tile("prefill", qkv, hopper)
    launch(
        triton_attention.two_way,
        (tokens // tile["ROWS"] + sequences, heads),
        *(qkv, out, starts, sequences),
        REACH=reach,
        SCALE=math.log2(math.e) / math.sqrt(dim),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        DIM=dim,
        DIM_PAD=max(16, next_power_of_2(dim)),
        **tile,
    )
    return out


def _tile(kind: str, q: Tensor, hopper: bool) -> dict[str, int]:
    """Tiles that compile with no spills for sm_80 and sm_90."""
    (rows, keys, warps, stages), dim = _TILES[kind], q.shape[2]
    if q.dtype == torch.float32 or dim > 256:
        rows, keys, warps, stages = 16, 16, 8, 2  # exact products and wide heads take registers
    elif dim > 128:  # a row's sums alone take half of a thread's registers in 4 warps
        keys, warps, stages = 32, 8, 2
    elif rows >= 64 and (dim > 64 or kind == "prefill") and not hopper:
        keys = 16 if kind == "shared" else 32  # with no `wgmma`, keys take registers
    would_spill = dim > 256 or (kind == "prefill" and dim <= 64 and not hopper)
    registers = {"maxnreg": 255} if would_spill else {}  # left alone, ptxas seeks a rounder count
    return {"ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": stages} | registers
