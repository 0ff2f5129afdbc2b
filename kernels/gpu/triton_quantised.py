"""Products with quantised weights. triton_kernels.py has the conventions.

Weights are widened a tile at a time, in registers, so only their few bits are read. FP8 is decoded
from plain bytes, as a card without FP8 cannot even load that type.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from volery.kernels.interface import Fp8
from volery.kernels.quantised import Quantised, Weight

FP8_BLOCK = 128

Launch = Callable[..., None]


def weights_alone(
    launch: Launch, x: Tensor, weight: Quantised, add: Tensor | None, few: bool
) -> Tensor:
    tokens, width = x.shape[0], weight.shape[0]
    exact = x.dtype == torch.float32  # which uses no tensor cores, and more registers
    rows, columns, step = (16, 32, 32) if exact else (16, 32, 128) if few else (128, 64, 64)
    out = x.new_empty(tokens, width)
    tensors, settings = tile_arguments(weight, step)
    launch(
        quantised_product,
        ((tokens + rows - 1) // rows, triton.cdiv(width, columns)),
        *(x, *tensors, out if add is None else add, out, tokens),
        **settings,
        ADD=0 if add is None else add.dim(),
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=4 if rows == 16 else 8,
        num_stages=3,
    )
    return out


def block_fp8(
    launch: Launch, x: Tensor, blocks: Fp8, weight: Quantised, add: Tensor | None, few: bool
) -> Tensor:
    """`blocks` is x, with a row for each FP8_BLOCK of its values."""
    (tokens, depth), width = x.shape, weight.shape[0]
    rows, columns = (16, 32) if few else (64, 128)
    out = x.new_empty(tokens, width)
    launch(
        block_fp8_product,
        ((tokens + rows - 1) // rows, triton.cdiv(width, columns)),
        *(*blocks, weight.codes, weight.scales, out if add is None else add, out, tokens),
        ADD=0 if add is None else add.dim(),
        DEPTH=depth,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        STEP=FP8_BLOCK,
        num_warps=4 if few else 8,
        num_stages=3,
    )
    return out


def tile_arguments(weight: Weight, step: int) -> tuple[list[Tensor], dict[str, Any]]:
    """Those that a kernel hands on to `weight_tile`. Any pointer will do for what is not read."""
    sizes = {"DEPTH": weight.shape[-1], "STEP": step}
    if not isinstance(weight, Quantised):
        return [weight] * 4, sizes | {"FORMAT": "", "GROUP": 0, "RUN": 0, "ROW_SCALES": False}
    others = (weight.scales if x is None else x for x in (weight.zeros, weight.row_scales))
    return [weight.codes, weight.scales, *others], sizes | {
        "FORMAT": weight.format,
        "GROUP": weight.group,
        "RUN": math.gcd(weight.kind.group, step),
        "ROW_SCALES": weight.row_scales is not None,
    }


@triton.jit
def _small_floats(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Their bits are moved to a float16's places, and then the exponent's bias is corrected."""
    bits = codes.to(tl.uint16)
    if FORMAT == "fp8":
        half, factor = (bits & 128) << 8 | (bits & 127) << 7, 256.0
    else:
        half, factor = (bits & 8) << 12 | (bits & 7) << 9, 16384.0
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factor


@triton.jit
def weight_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    row: tl.tensor,
    at: tl.int32,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[STEP, rows]: the values of some rows of a weight from column `at` on, and zeros past their
    end. With no FORMAT, `codes` are the values. Each RUN of a tile's columns has one scale."""
    per_byte: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "fp4" else 1
    k = at // per_byte + tl.arange(0, STEP // per_byte)[None, :]
    there = k < DEPTH // per_byte if DEPTH % STEP else tl.full(k.shape, True, tl.int1)
    values = tl.load(codes + row[:, None] * (DEPTH // per_byte) + k, mask=there, other=0)
    if FORMAT != "":
        if per_byte == 2:
            values = tl.interleave(values & 15, values >> 4)
        if FORMAT == "int8":
            numbers = values.to(tl.int8, bitcast=True).to(tl.float32)
        elif FORMAT == "int4":
            numbers = values.to(tl.float32)
        else:
            numbers = _small_floats(values, FORMAT)
        group = tl.minimum(at + RUN * tl.arange(0, STEP // RUN), DEPTH - 1) // GROUP
        own = row[:, None] * (DEPTH // GROUP) + group[None, :]
        runs = tl.reshape(numbers, [row.shape[0], STEP // RUN, RUN])
        if FORMAT == "int4":
            runs -= tl.load(zeros + own).to(tl.float32)[:, :, None]
        scale = tl.load(scales + own).to(tl.float32)
        if ROW_SCALES:
            scale *= tl.load(row_scales + row)[:, None]
        values = tl.reshape(runs * scale[:, :, None], [row.shape[0], STEP])
    return tl.trans(values)


@triton.jit
def _store_sums(
    sums: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    tokens: tl.int32,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """ADD is the dimensions of `add`: 1 for a bias, and 2 for a residual."""
    at = token[:, None].to(tl.int64) * WIDTH + column[None, :]
    inside = (token < tokens)[:, None] & (column < WIDTH)[None, :]
    if ADD == 1:
        sums += tl.load(add + column, mask=column < WIDTH, other=0.0)[None, :]
    elif ADD == 2:
        sums += tl.load(add + at, mask=inside, other=0.0)
    tl.store(out + at, sums, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def quantised_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    ADD: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program a tile of the result. An edge tile reads its last row or column repeatedly."""
    token, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x += tl.minimum(token, tokens - 1)[:, None].to(tl.int64) * DEPTH + k[None, :]
    row = tl.minimum(column, WIDTH - 1).to(tl.int64)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, DEPTH, STEP):
        there = at + k < DEPTH if DEPTH % STEP else tl.full([STEP], True, tl.int1)
        inputs = tl.load(x + at, mask=there[None, :], other=0.0)
        tile = weight_tile(
            codes, scales, zeros, row_scales, row, at, FORMAT, GROUP, RUN, ROW_SCALES, DEPTH, STEP
        )
        sums = tl.dot(inputs, tile.to(inputs.dtype), sums, input_precision="ieee")
    _store_sums(sums, add, out, token, column, tokens, ADD, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def block_fp8_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    ADD: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`quantised_product` on FP8 tensor cores. Both sides have a scale for each STEP of a row."""
    token, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x_row = tl.minimum(token, tokens - 1).to(tl.int64) * (DEPTH // STEP)
    row = tl.minimum(column, WIDTH - 1).to(tl.int64) * (DEPTH // STEP)
    x += x_row[:, None] * STEP + k[None, :]
    codes += row[None, :] * STEP + k[:, None]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(DEPTH // STEP):
        tile = tl.load(codes + block * STEP).to(tl.float8e4nv, bitcast=True)
        product = tl.dot(tl.load(x + block * STEP), tile)
        scale = tl.load(scales + row + block).to(tl.float32)
        sums += product * tl.load(x_scales + x_row + block)[:, None] * scale[None, :]
    _store_sums(sums, add, out, token, column, tokens, ADD, WIDTH)
