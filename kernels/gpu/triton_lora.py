"""What LoRA adapters add to a product. triton_kernels.py has the conventions.

A tile of tokens may have any mix of adapters, and programs skip those that it lacks. So the grids
depend on shapes alone, and a CUDA graph replays any mix.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from volery.kernels.interface import Lora

_FEW_TOKENS = 256  # so few would leave most of a GPU idle, unless the first product is split
_SPLITS, _ROWS, _RANKS, _COLUMNS = 8, 16, 16, 128
_MOST_PARTS = 4


def lora(
    launch: Callable[..., None], x: Tensor, slots: Tensor, w: Lora, add: Tensor | None
) -> Tensor:
    (tokens, depth), (count, parts, rank, _), width = x.shape, w.down.shape, w.up.shape[2]
    splits, step = _SPLITS if tokens <= _FEW_TOKENS else 1, 32 if x.dtype == torch.float32 else 128
    low, out = (
        x.new_empty(tokens, splits, parts, rank, dtype=torch.float32),
        x.new_empty(tokens, width),
    )
    shared = {"PARTS": parts, "RANK": rank, "SPLITS": splits, "ROWS": _ROWS, "RANKS": _RANKS}
    tiles = triton.cdiv(tokens, _ROWS)
    launch(
        lora_shrink,
        (tiles, count * parts, splits),
        *(x, slots, w.down, w.ranks, low, tokens),
        **shared,
        DEPTH=depth,
        SPAN=triton.cdiv(depth, splits * step) * step,
        STEP=step,
        num_warps=4,
    )
    ends = [*accumulate(w.widths), *[width] * _MOST_PARTS]
    launch(
        lora_expand,
        (tiles, triton.cdiv(max(w.widths), _COLUMNS), parts),
        *(low, slots, w.up, w.ranks, out if add is None else add, out, tokens),
        **shared,
        ADD=0 if add is None else add.dim(),
        END_0=ends[0],
        END_1=ends[1],
        END_2=ends[2],
        WIDTH=width,
        COLUMNS=_COLUMNS,
        num_warps=4,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def lora_shrink(
    x: tl.tensor,
    slots: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    low: tl.tensor,
    tokens: tl.int32,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for a tile of tokens, one part of one adapter, and a SPAN of the input."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    factor, split = tl.program_id(1), tl.program_id(2)
    own = tl.load(slots + row, mask=row < tokens, other=-1) == factor // PARTS
    rank = tl.load(ranks + factor) * tl.max(own.to(tl.int32))
    down += factor.to(tl.int64) * RANK * DEPTH
    low += ((row[:, None] * SPLITS + split) * PARTS + factor % PARTS) * RANK
    for first in range(0, rank, RANKS):
        j, sums = first + tl.arange(0, RANKS), tl.zeros([ROWS, RANKS], tl.float32)
        for at in range(0, SPAN, STEP):
            k = split * SPAN + at + tl.arange(0, STEP)
            inputs = tl.load(
                x + row[:, None] * DEPTH + k[None, :],
                mask=own[:, None] & (k < DEPTH)[None, :],
                other=0.0,
            )
            values = tl.load(
                down + j[None, :] * DEPTH + k[:, None],
                mask=(j < rank)[None, :] & (k < DEPTH)[:, None],
                other=0.0,
            )
            sums = tl.dot(inputs, values, sums, input_precision="ieee")
        tl.store(low + j[None, :], sums, mask=own[:, None] & (j < rank)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def lora_expand(
    low: tl.tensor,
    slots: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    ADD: tl.constexpr,
    END_0: tl.constexpr,
    END_1: tl.constexpr,
    END_2: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for a tile of tokens and some columns of one part. ADD is `add`'s dimensions."""
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    start = tl.where(part < 2, part * END_0, tl.where(part == 2, END_1, END_2))
    end = tl.where(part < 2, tl.where(part == 0, END_0, END_1), tl.where(part == 2, END_2, WIDTH))
    start += tl.program_id(1) * COLUMNS
    if start >= end:
        return

    column = start + tl.arange(0, COLUMNS)
    slot_of = tl.load(slots + row, mask=row < tokens, other=-1)
    low += (row[:, None] * SPLITS * PARTS + part) * RANK
    sums, slot = tl.zeros([ROWS, COLUMNS], tl.float32), tl.max(slot_of)
    while slot >= 0:
        own, rank = slot_of == slot, tl.load(ranks + slot * PARTS + part)
        for first in range(0, rank, RANKS):
            j, inputs = first + tl.arange(0, RANKS), tl.zeros([ROWS, RANKS], tl.float32)
            for split in tl.static_range(SPLITS):
                inputs += tl.load(
                    low + split * PARTS * RANK + j[None, :],
                    mask=own[:, None] & (j < rank)[None, :],
                    other=0.0,
                )
            values = tl.load(
                up + (slot.to(tl.int64) * RANK + j[:, None]) * WIDTH + column[None, :],
                mask=(j < rank)[:, None] & (column < end)[None, :],
                other=0.0,
            )
            more = tl.dot(inputs.to(values.dtype), values, sums, input_precision="ieee")
            sums = tl.where(own[:, None], more, sums)  # whatever another's adapter holds
        slot = tl.max(tl.where(slot_of < slot, slot_of, -1))

    inside = (row < tokens)[:, None] & (column < end)[None, :]
    if ADD:
        rows = row[:, None] * (WIDTH if ADD == 2 else 0)
        sums += tl.load(add + rows + column[None, :], mask=inside, other=0.0)
    tl.store(out + row[:, None] * WIDTH + column[None, :], sums, mask=inside)
