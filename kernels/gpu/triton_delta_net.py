"""Gated DeltaNet. kernels/reference/delta_net.py has the rule, and triton_kernels.py the
conventions.

`delta_step` takes the sequences that have one token, and `delta_chunks` those that have several.
The columns of a head's matrix do not affect each other, so a program holds a strip of them in
registers. A row of `mixed` is WIDTH long: the CHANNELS of q, k and v, and then z.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from volery.kernels.gpu.triton_kernels import find_run
from volery.kernels.interface import DeltaSizes, DeltaWeights, PagedBatch

_TOKENS, _CHANNELS = 8, 128  # of a tile of the convolution


def mix(
    launch: Callable[..., None],
    mixed: Tensor,
    gates: Tensor,
    states: Tensor,
    batch: PagedBatch,
    w: DeltaWeights,
    s: DeltaSizes,
    eps: float,
) -> Tensor:
    tokens, sequences = len(mixed), len(batch.kv_lens)
    convolved, out = mixed.new_empty(tokens, s.channels), mixed.new_empty(tokens, s.value_width)
    places = states, batch.query_starts, batch.kv_lens, batch.state_slots
    row = {"WIDTH": s.input_width, "CHANNELS": s.channels}
    kept = {
        "STRIDE": states.stride(0),
        "KEPT_AT": s.matrix_floats,
        "TAPS": s.taps,
        "TILE": _CHANNELS,
    }
    tiles = cdiv(s.channels, _CHANNELS)
    grid = tokens // _TOKENS + sequences, tiles
    launch(
        convolve,
        grid,
        mixed,
        *places,
        w.convolution,
        convolved,
        sequences,
        **row,
        **kept,
        TOKENS=_TOKENS,
    )
    launch(
        keep_last_inputs,
        (sequences, tiles),
        mixed,
        *places,
        **row,
        **kept,
        TAPS_PAD=next_power_of_2(s.taps),
    )

    heads = {"HEADS": s.value_heads, "DIM": s.value_dim}
    keys = {
        "KEY_HEADS": s.key_heads,
        "KEY_DIM": s.key_dim,
        "KEY_DIM_PAD": max(next_power_of_2(s.key_dim), 16),
    }
    sizes = heads | keys | {"CHANNELS": s.channels, "STRIDE": states.stride(0)}
    arguments = gates, *places, convolved, w.decay, out
    launch(
        delta_step,
        (sequences, s.value_heads, cdiv(s.value_dim, 32)),
        *arguments,
        **sizes,
        COLUMNS=32,
    )
    if tokens > sequences:
        launch(
            delta_chunks,
            (sequences, s.value_heads, cdiv(s.value_dim, 16)),
            *arguments,
            **sizes,
            COLUMNS=16,
            PRECISION="tf32x3" if mixed.dtype == torch.float32 else "tf32",
            num_warps=8,
            num_stages=1,
        )
    padded = {"HEADS_PAD": next_power_of_2(s.value_heads), "DIM_PAD": next_power_of_2(s.value_dim)}
    launch(
        gate_heads, (tokens,), mixed, w.norm, out, EPS=eps, **row, **heads, **padded, num_warps=8
    )
    return out


@triton.jit
def _inputs(
    mixed: tl.tensor,
    kept: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    count: tl.int32,
    past: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The convolution's inputs at some of a chunk's tokens, or before them."""
    inside = (token < count) & (channel < CHANNELS)
    own = tl.load(mixed + token * WIDTH + channel, mask=inside & (token >= 0), other=0.0)
    earlier = kept + (TAPS - 1 + token) * CHANNELS + channel
    return own + tl.load(earlier, mask=inside & (token < 0) & (token + past >= 0), other=0.0)


@triton.jit(do_not_specialize=["sequences"])
def convolve(
    mixed: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sequences: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    KEPT_AT: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program for some channels of a tile of one sequence's tokens."""
    sequence = find_run(query_starts, sequences, tl.program_id(0), TOKENS)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    first = (tl.program_id(0) - start // TOKENS - sequence) * TOKENS
    if first >= count:
        return
    token = first + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    kept = states + tl.load(slots + sequence).to(tl.int64) * STRIDE + KEPT_AT
    past = tl.load(kv_lens + sequence) - count
    mixed += start.to(tl.int64) * WIDTH
    sums = tl.zeros([TOKENS, TILE], tl.float32)
    for tap in tl.static_range(TAPS):
        x = _inputs(
            mixed, kept, token + tap - (TAPS - 1), channel, count, past, WIDTH, CHANNELS, TAPS
        )
        sums += x * tl.load(weight + tap * CHANNELS + channel, mask=channel < CHANNELS, other=0.0)
    out += (start + token).to(tl.int64) * CHANNELS + channel
    tl.store(out, sums * tl.sigmoid(sums), mask=(token < count) & (channel < CHANNELS))


@triton.jit
def keep_last_inputs(
    mixed: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    KEPT_AT: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    TAPS_PAD: tl.constexpr,
) -> None:
    """One program for some channels of a sequence."""
    sequence = tl.program_id(0)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    if count == 0:
        return
    place = tl.arange(0, TAPS_PAD)[:, None]
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    kept = states + tl.load(slots + sequence).to(tl.int64) * STRIDE + KEPT_AT
    past = tl.load(kv_lens + sequence) - count
    mixed += start.to(tl.int64) * WIDTH
    x = _inputs(
        mixed, kept, count - (TAPS - 1) + place, channel, count, past, WIDTH, CHANNELS, TAPS
    )
    tl.debug_barrier()  # some of them only move
    tl.store(kept + place * CHANNELS + channel, x, mask=(place < TAPS - 1) & (channel < CHANNELS))


@triton.jit
def _gates(
    b: tl.tensor, there: tl.tensor, decay: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the decay, and beta, from pointers to b. Both are 0 where there is no
    token."""
    a = tl.load(b + HEADS, mask=there, other=0.0) + tl.load(decay + HEADS)
    softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(tl.minimum(a, 20.0))))
    beta = tl.sigmoid(tl.load(b, mask=there, other=0.0).to(tl.float32))
    return tl.where(there, -tl.exp(tl.load(decay)) * softplus, 0.0), tl.where(there, beta, 0.0)


@triton.jit
def _unit(pointers: tl.tensor, there: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask=there, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + 1e-6)


@triton.jit
def delta_step(
    gates: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    convolved: tl.tensor,
    decay: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIM_PAD: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for a strip of a sequence's head."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    token = tl.load(query_starts + sequence).to(tl.int64)
    count = tl.load(query_starts + sequence + 1) - token
    if count != 1:
        return
    d, column = (
        tl.arange(0, KEY_DIM_PAD)[:, None],
        tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    states += tl.load(slots + sequence).to(tl.int64) * STRIDE + (head * KEY_DIM + d) * DIM + column
    inside = (d < KEY_DIM) & (column < DIM)
    strip = tl.where(tl.load(kv_lens + sequence) > 1, tl.load(states, mask=inside, other=0.0), 0.0)

    convolved += token * CHANNELS
    queries = convolved + head // (HEADS // KEY_HEADS) * KEY_DIM + d
    q, k = _unit(queries, d < KEY_DIM, 0), _unit(queries + KEY_HEADS * KEY_DIM, d < KEY_DIM, 0)
    v = tl.load(
        convolved + 2 * KEY_HEADS * KEY_DIM + head * DIM + column, mask=column < DIM, other=0.0
    )
    g, beta = _gates(gates + token * 2 * HEADS + head, count == 1, decay + head, HEADS)
    strip *= tl.exp(g)
    strip += k * (beta * (v - tl.sum(k * strip, 0, keep_dims=True)))
    tl.store(states, strip, mask=inside)
    result = tl.sum(q * strip, 0, keep_dims=True) * KEY_DIM**-0.5
    tl.store(out + (token * HEADS + head) * DIM + column, result, mask=column < DIM)


@triton.jit
def delta_chunks(
    gates: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    slots: tl.tensor,
    convolved: tl.tensor,
    decay: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIM_PAD: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program for a strip of a sequence's head. It takes 16 tokens at a time, by products.

    Token i changes the matrix by k_i (x) u_i, and u_i depends on the changes before it:
    (I + A) u = beta * (v - what the matrix gave before them). A is strictly lower triangular, so
    its 16th power is zero, and the inverse is (I - A)(I + A^2)(I + A^4)(I + A^8).
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    if stop - start < 2:
        return
    d, column = (
        tl.arange(0, KEY_DIM_PAD),
        tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :],
    )
    states += (
        tl.load(slots + sequence).to(tl.int64) * STRIDE
        + (head * KEY_DIM + d[:, None]) * DIM
        + column
    )
    inside = (d[:, None] < KEY_DIM) & (column < DIM)
    resumed = tl.load(kv_lens + sequence) > stop - start
    strip = tl.where(resumed, tl.load(states, mask=inside, other=0.0), 0.0)

    i = tl.arange(0, 16)
    for first in range(start, stop, 16):
        token, there = (first + i).to(tl.int64), first + i < stop
        g, beta = _gates(gates + token * 2 * HEADS + head, there, decay + head, HEADS)
        fallen, total = tl.cumsum(g, 0), tl.sum(g)
        between = tl.where(
            i[:, None] >= i[None, :],
            tl.exp(tl.minimum(fallen[:, None] - fallen[None, :], 0.0)),
            0.0,
        )
        rows = convolved + token[:, None] * CHANNELS
        queries, real = (
            rows + head // (HEADS // KEY_HEADS) * KEY_DIM + d[None, :],
            there[:, None] & (d[None, :] < KEY_DIM),
        )
        k = _unit(queries + KEY_HEADS * KEY_DIM, real, 1)

        power = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * beta[:, None]
        power = tl.where(i[:, None] > i[None, :], power, 0.0)
        inverse = tl.where(i[:, None] == i[None, :], 1.0, -power)
        for _ in tl.static_range(3):  # the powers grow large and cancel, so these are exact
            power = tl.dot(power, power, input_precision="ieee")
            inverse = tl.dot(inverse, power, inverse, input_precision="ieee")

        live = there[:, None] & (column < DIM)
        v = tl.load(rows + 2 * KEY_HEADS * KEY_DIM + head * DIM + column, mask=live, other=0.0)
        known = tl.dot(k, strip, input_precision=PRECISION) * tl.exp(fallen)[:, None]
        u = tl.dot(inverse, beta[:, None] * (v - known), input_precision=PRECISION)
        q = _unit(queries, real, 1) * KEY_DIM**-0.5
        result = tl.dot(q, strip, input_precision=PRECISION) * tl.exp(fallen)[:, None]
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
        result = tl.dot(scores, u, result, input_precision=PRECISION)
        tl.store(out + (token[:, None] * HEADS + head) * DIM + column, result, mask=live)
        lasting = u * tl.exp(total - fallen)[:, None]
        strip = tl.dot(tl.trans(k), lasting, strip * tl.exp(total), input_precision=PRECISION)
    tl.store(states, strip, mask=inside)


@triton.jit
def gate_heads(
    mixed: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    DIM_PAD: tl.constexpr,
) -> None:
    """One program a token. It normalises each head's result in place, and gates it with z."""
    token, head, d = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, HEADS_PAD)[:, None],
        tl.arange(0, DIM_PAD)[None, :],
    )
    inside = (head < HEADS) & (d < DIM)
    out += (token * HEADS + head) * DIM + d
    x = tl.load(out, mask=inside, other=0.0).to(tl.float32)
    z = tl.load(mixed + token * WIDTH + CHANNELS + head * DIM + d, mask=inside, other=0.0).to(
        tl.float32
    )
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS) * tl.load(
        norm + d, mask=d < DIM, other=0.0
    )
    tl.store(out, x * z * tl.sigmoid(z), mask=inside)
