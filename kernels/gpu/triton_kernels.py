"""A layer's GPU kernels, apart from attention.

kernels/reference states what each computes, and kernels.py launches them.

Model sizes are compile-time constants. An `X_PAD` is X rounded up to a power of two. A cache
is passed whole, as `keys` and its number of `blocks`: given two views of it, a compiled graph would
copy the pool to write to them. Its blocks lie PAGE elements apart.
"""

import triton
import triton.language as tl


@triton.jit
def find_run(starts: tl.tensor, runs: tl.int32, tile: tl.int32, TOKENS: tl.constexpr) -> tl.int32:
    """Which run of tokens, such as a sequence, has this tile: the last run r whose first tile,
    starts[r] // TOKENS + r, is at most `tile`."""
    low = 0
    high = tl.cast(runs, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // TOKENS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def gelu_of(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    if TANH:
        return x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    return x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))


@triton.jit
def _store_fp8(row: tl.tensor, out: tl.tensor, scales: tl.tensor, inside: tl.tensor) -> None:
    """Write this program's row as E4M3, whose largest number is 448, and its scale."""
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-12) / 448.0
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out, (row * (1 / scale)).to(tl.float8e4nv), mask=inside)


@triton.jit
def to_fp8(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr
) -> None:
    """One program a token."""
    column = tl.arange(0, SIZE_PAD)
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    row = tl.load(x + at, mask=column < SIZE, other=0.0).to(tl.float32)
    _store_fp8(row, out + at, scales, column < SIZE)


@triton.jit
def _normalise(
    x: tl.tensor, weight: tl.tensor, inside: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    row = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(weight, mask=inside, other=0.0).to(tl.float32)
    return row * tl.rsqrt(tl.sum(row * row) / SIZE + EPS) * scale


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """One program a token."""
    column = tl.arange(0, SIZE_PAD)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    tl.store(out + at, _normalise(x + at, weight + column, inside, EPS, SIZE), mask=inside)


@triton.jit
def rms_norm_fp8(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """One program a token."""
    column = tl.arange(0, SIZE_PAD)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    _store_fp8(_normalise(x + at, weight + column, inside, EPS, SIZE), out + at, scales, inside)


@triton.jit
def layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    RESIDUAL: tl.constexpr,
    BIAS: tl.constexpr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """One program a token."""
    column = tl.arange(0, SIZE_PAD)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if RESIDUAL:
        row += tl.load(residual + at, mask=inside, other=0.0)
    row = tl.where(inside, row - tl.sum(row) / SIZE, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / SIZE + EPS)
    row *= tl.load(weight + column, mask=inside, other=0.0)
    if BIAS:
        row += tl.load(bias + column, mask=inside, other=0.0)
    tl.store(out + at, row, mask=inside)


@triton.jit
def gelu(
    x: tl.tensor,
    out: tl.tensor,
    GATED: tl.constexpr,
    TANH: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for TILE columns of a token."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = x + token * (2 * SIZE if GATED else SIZE) + column
    row = tl.load(at, mask=column < SIZE, other=0.0).to(tl.float32)
    row = gelu_of(row, TANH)
    if GATED:
        row *= tl.load(at + SIZE, mask=column < SIZE, other=0.0)
    tl.store(out + token * SIZE + column, row, mask=column < SIZE)


@triton.jit
def _activate(gate_up: tl.tensor, column: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Some columns of this program's token."""
    at = gate_up + tl.program_id(0).to(tl.int64) * 2 * SIZE + column
    gate = tl.load(at, mask=column < SIZE, other=0.0).to(tl.float32)
    return gate * tl.sigmoid(gate) * tl.load(at + SIZE, mask=column < SIZE, other=0.0)


@triton.jit
def silu_mul(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    """One program for TILE columns of a token."""
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    tl.store(out + at, _activate(gate_up, column, SIZE), mask=column < SIZE)


@triton.jit
def silu_mul_fp8(
    gate_up: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """One program a token."""
    column = tl.arange(0, SIZE_PAD)
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    _store_fp8(_activate(gate_up, column, SIZE), out + at, scales, column < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def gated_linear(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program for a tile of the result. The gate and up halves never reach memory.

    Programs go through bands of 8 row tiles, column by column, so that those that run together
    find their operands in the L2 cache. An edge tile reads its last row or column repeatedly.
    """
    band_size: tl.constexpr = 8 * ((WIDTH + COLUMNS - 1) // COLUMNS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(tokens, ROWS) - 8 * band, 8)
    row = (8 * band + place % height) * ROWS + tl.arange(0, ROWS)
    column = place // height * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.arange(0, STEP)
    x += tl.minimum(row, tokens - 1).to(tl.int64)[:, None] * DEPTH + k[None, :]
    weight += tl.minimum(column, WIDTH - 1).to(tl.int64)[None, :] * DEPTH + k[:, None]
    gate, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, DEPTH, STEP):
        there = first + k < DEPTH if DEPTH % STEP else tl.full([STEP], True, tl.int1)
        inputs = tl.load(x + first, mask=there[None, :], other=0.0)
        gates = tl.load(weight + first, mask=there[:, None], other=0.0)
        ups = tl.load(weight + WIDTH * DEPTH + first, mask=there[:, None], other=0.0)
        gate, up = tl.dot(inputs, gates, gate), tl.dot(inputs, ups, up)
    at = row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    inside = (row < tokens)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + at, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    EPS: tl.constexpr,
    NORMED: tl.constexpr,
    ROTARY: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
) -> None:
    """Normalise and rotate the heads at the [heads, 1] pointers `source`, into `target`.

    The dimensions after the first ROTARY are paired too, and turn by nothing.
    """
    pair = tl.arange(0, DIM_PAD // 2)[None, :]
    paired, turns = pair < DIM // 2, pair < ROTARY // 2
    first, second = pair, pair + DIM // 2
    if ROTARY < DIM:
        first, second = (
            tl.where(turns, pair, pair + ROTARY // 2),
            tl.where(turns, pair + ROTARY // 2, second),
        )
    mask = inside & paired
    low = tl.load(source + first, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + second, mask=mask, other=0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + EPS)[:, None]
        low *= scale * tl.load(norm + first, mask=paired).to(tl.float32)
        high *= scale * tl.load(norm + second, mask=paired).to(tl.float32)
    cos = tl.load(cos_sin + pair, mask=turns, other=1.0)
    sin = tl.load(cos_sin + ROTARY // 2 + pair, mask=turns, other=0.0)
    tl.store(target + first, low * cos - high * sin, mask=mask)
    tl.store(target + second, high * cos + low * sin, mask=mask)


@triton.jit(do_not_specialize=["blocks"])
def rope_store(
    qkv: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    qk_norm: tl.tensor,
    EPS: tl.constexpr,
    NORMS: tl.constexpr,
    STORES: tl.constexpr,
    ROTARY: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_PAD: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One program a token. The first NORMS of q, k and v are normalised."""
    token = tl.program_id(0).to(tl.int64)
    heads: tl.constexpr = KV_HEADS * GROUP
    row = qkv + token * (heads + 2 * KV_HEADS * STORES) * DIM
    cos_sin = rope + tl.load(positions + token).to(tl.int64) * ROTARY
    kv_head, d = tl.arange(0, KV_HEADS_PAD)[:, None], tl.arange(0, DIM_PAD)[None, :]
    key, real = row + (heads + kv_head) * DIM, kv_head < KV_HEADS
    if STORES:
        slot = tl.load(slots + token).to(tl.int64)
        value = tl.load(key + KV_HEADS * DIM + d, mask=real & (d < DIM), other=0.0)

    head = tl.arange(0, HEADS_PAD)[:, None]
    q_out = q + (token * heads + head) * DIM
    _rotate(
        row + head * DIM,
        q_out,
        head < heads,
        cos_sin,
        qk_norm,
        EPS,
        NORMS > 0,
        ROTARY,
        DIM,
        DIM_PAD,
    )
    if STORES:
        keys += slot // BLOCK * PAGE + (kv_head * BLOCK + slot % BLOCK) * DIM
        _rotate(key, keys, real, cos_sin, qk_norm + DIM, EPS, NORMS > 1, ROTARY, DIM, DIM_PAD)
        if NORMS > 2:
            value = value.to(tl.float32)
            value *= tl.rsqrt(tl.sum(value * value, 1) / DIM + EPS)[:, None]
            value *= tl.load(qk_norm + 2 * DIM + d, mask=d < DIM)
        tl.store(keys + tl.cast(blocks, tl.int64) * PAGE + d, value, mask=real & (d < DIM))


@triton.jit(do_not_specialize=["blocks"])
def store_int8(
    fresh: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    KV_HEADS_PAD: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """One program for a token's keys or values, which `fresh` has as [2, T, KV_HEADS, DIM]."""
    token, half = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    kv_head, d = tl.arange(0, KV_HEADS_PAD)[:, None], tl.arange(0, DIM_PAD)[None, :]
    inside, row = (kv_head < KV_HEADS) & (d < DIM), half * tl.num_programs(0) + token
    x = tl.load(fresh + (row * KV_HEADS + kv_head) * DIM + d, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30) / 127
    slot = tl.load(slots + token).to(tl.int64)
    tile = keys + (half * blocks + slot // BLOCK) * PAGE + kv_head * BLOCK * (DIM + 4)
    tl.store(tile + slot % BLOCK * DIM + d, tl.floor(x / scale + 0.5).to(tl.int8), mask=inside)
    scales = (tile + BLOCK * DIM + slot % BLOCK * 4).to(tl.pointer_type(tl.float32))
    spoilt = tl.sum(x * 0, 1, keep_dims=True)  # NaN, unless all are finite
    tl.store(scales, scale + spoilt, mask=kv_head < KV_HEADS)
