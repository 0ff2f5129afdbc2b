"""A mixture of experts, as two grouped products. triton_kernels.py has the conventions.

A *pick* is one of a token's experts, numbered token * top_k + place. Picks are sorted by expert on
the device, and a program finds its expert from its number, so the host never learns the counts.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from volery.kernels.gpu.triton_kernels import find_run, gelu_of
from volery.kernels.gpu.triton_quantised import tile_arguments, weight_tile
from volery.kernels.interface import ExpertWeights, Routing
from volery.kernels.quantised import Weight
from volery.kernels.reference.experts import route

_FEW_PICKS = 16  # for each expert; up to so many, the reading of the weights is all that counts


def mix(
    launch: Callable[..., None], x: Tensor, scores: Tensor, w: ExpertWeights, routing: Routing
) -> Tensor:
    (tokens, hidden), (experts, _, inner) = x.shape, w.down.shape
    chosen, shares = route(scores, w.scales, routing)
    ranked, picks = chosen.flatten().int().sort()
    numbers = torch.arange(experts + 1, dtype=torch.int32, device=x.device)
    starts, count = torch.searchsorted(ranked, numbers, out_int32=True), tokens * routing.top_k
    few = not torch.compiler.is_exporting() and count <= _FEW_PICKS * experts
    exact = x.dtype == torch.float32  # which uses no tensor cores, and more registers
    rows, columns, step = (16, 32, 16) if exact else (16 if few else 64, 64, 64)

    def product(x: Tensor, weight: Weight, bias: Tensor | None, width: int, first: bool) -> Tensor:
        out = x.new_empty(count, width)
        tensors, settings = tile_arguments(weight, step)
        launch(
            expert_product,
            (triton.cdiv(width, columns), count // rows + experts),
            *(x, *tensors, x if bias is None else bias, out),
            *(picks, starts, shares.contiguous(), experts),
            **settings,
            ACTIVATION=routing.activation if first else "",
            SLOPE=float(routing.slope),
            LIMIT=float(routing.limit),
            TOP_K=routing.top_k,
            BIAS=bias is not None,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
            num_warps=4,
            num_stages=3,
        )
        return out

    middle = product(x, w.gate_up, w.gate_up_bias, inner, first=True)
    return product(middle, w.down, w.down_bias, hidden, first=False).view(tokens, -1, hidden).sum(1)


@triton.jit(do_not_specialize=["experts"])
def expert_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,
    starts: tl.tensor,
    shares: tl.tensor,
    experts: tl.int32,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROW_SCALES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    TOP_K: tl.constexpr,
    BIAS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for some columns of a tile of one expert's picks. `out` has a row for each pick.

    With an ACTIVATION it is the gated product of the tokens. Without, it is the product of that
    one's result, times each pick's share. An edge tile reads its last row or column repeatedly.
    """
    gated: tl.constexpr = ACTIVATION != ""
    tile = tl.program_id(1)
    expert = find_run(starts, experts, tile, ROWS)
    start, stop = tl.load(starts + expert), tl.load(starts + expert + 1)
    first = start + (tile - start // ROWS - expert) * ROWS
    if first >= stop:
        return

    row, k = first + tl.arange(0, ROWS), tl.arange(0, STEP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    pick = tl.load(picks + tl.minimum(row, stop - 1))
    x += (pick // TOP_K if gated else pick)[:, None] * DEPTH + k[None, :]
    own = expert.to(tl.int64) * (2 * WIDTH if gated else WIDTH) + tl.minimum(column, WIDTH - 1)
    sums, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for at in range(0, DEPTH, STEP):
        there = at + k < DEPTH if DEPTH % STEP else tl.full([STEP], True, tl.int1)
        inputs = tl.load(x + at, mask=there[None, :], other=0.0)
        values = weight_tile(
            codes, scales, zeros, row_scales, own, at, FORMAT, GROUP, RUN, ROW_SCALES, DEPTH, STEP
        )
        sums = tl.dot(inputs, values.to(inputs.dtype), sums, input_precision="ieee")
        if gated:
            values = weight_tile(
                codes,
                scales,
                zeros,
                row_scales,
                own + WIDTH,
                at,
                FORMAT,
                GROUP,
                RUN,
                ROW_SCALES,
                DEPTH,
                STEP,
            )
            up = tl.dot(inputs, values.to(inputs.dtype), up, input_precision="ieee")
    if BIAS:
        sums += tl.load(bias + own)[None, :]
        if gated:
            up += tl.load(bias + WIDTH + own)[None, :]

    if ACTIVATION == "silu":
        sums *= tl.sigmoid(sums) * up
    elif ACTIVATION == "clamped":
        sums = tl.minimum(sums, LIMIT)
        sums *= tl.sigmoid(SLOPE * sums) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    elif gated:
        sums = gelu_of(sums, ACTIVATION == "gelu_tanh") * up
    else:
        sums *= tl.load(shares + pick)[:, None]
    inside = (row < stop)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + pick[:, None] * WIDTH + column[None, :], sums, mask=inside)
