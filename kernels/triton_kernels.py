"""The GPU kernels. kernels/reference.py states what each computes; gpu.py launches them. Internal.

Model sizes are compile-time constants. An `X_PAD` is X rounded up to a power of two. A cache
is passed whole, as `keys` and its number of `blocks`: given two views of it, a compiled graph would
copy the pool to write to them.
"""

import triton
import triton.language as tl


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
) -> None:
    """One program a token."""
    column = tl.arange(0, SIZE_PAD)
    inside = column < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + column
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(weight + column, mask=inside).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * scale, mask=inside)


@triton.jit
def silu_mul(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    """One program for TILE columns of a token."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < SIZE
    gate = tl.load(gate_up + token * 2 * SIZE + column, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + column, mask=inside).to(tl.float32)
    tl.store(out + token * SIZE + column, gate * tl.sigmoid(gate) * up, mask=inside)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    EPS: tl.constexpr,
    NORMED: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
) -> None:
    """Normalise and rotate the heads at the [heads, 1] pointers `source`, into `target`."""
    half: tl.constexpr = DIM // 2
    pair = tl.arange(0, DIM_PAD // 2)[None, :]
    paired = pair < half
    mask = inside & paired
    low = tl.load(source + pair, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + half + pair, mask=mask, other=0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + EPS)[:, None]
        low *= scale * tl.load(norm + pair, mask=paired).to(tl.float32)
        high *= scale * tl.load(norm + half + pair, mask=paired).to(tl.float32)
    cos = tl.load(cos_sin + pair, mask=paired)
    sin = tl.load(cos_sin + half + pair, mask=paired)
    tl.store(target + pair, low * cos - high * sin, mask=mask)
    tl.store(target + half + pair, high * cos + low * sin, mask=mask)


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
    NORMED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_PAD: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a token."""
    token = tl.program_id(0).to(tl.int64)
    heads: tl.constexpr = KV_HEADS * GROUP
    values = keys + tl.cast(blocks, tl.int64) * (KV_HEADS * BLOCK * DIM)
    row = qkv + token * (heads + 2 * KV_HEADS) * DIM
    cos_sin = rope + tl.load(positions + token).to(tl.int64) * DIM
    slot = tl.load(slots + token).to(tl.int64)

    kv_head, d = tl.arange(0, KV_HEADS_PAD)[:, None], tl.arange(0, DIM_PAD)[None, :]
    at = ((slot // BLOCK * KV_HEADS + kv_head) * BLOCK + slot % BLOCK) * DIM
    key, real = row + (heads + kv_head) * DIM, kv_head < KV_HEADS
    value = tl.load(key + KV_HEADS * DIM + d, mask=real & (d < DIM))

    head = tl.arange(0, HEADS_PAD)[:, None]
    q_out = q + (token * heads + head) * DIM
    _rotate(row + head * DIM, q_out, head < heads, cos_sin, qk_norm, EPS, NORMED, DIM, DIM_PAD)
    _rotate(key, keys + at, real, cos_sin, qk_norm + DIM, EPS, NORMED, DIM, DIM_PAD)
    tl.store(values + at + d, value, mask=real & (d < DIM))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel_argmax(
    scores: tl.tensor,
    floor: tl.tensor,
    keys: tl.tensor,
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for TILE ids of a row; it writes the tile's winner."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE)
    score = tl.load(scores + row * SIZE + ids, mask=ids < SIZE, other=-float("inf"))
    key = tl.load(keys + row)
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away.
    wait = tl.where(u < 0.02, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
    noisy = tl.where(score < tl.load(floor + row), -float("inf"), score - tl.log(wait))
    at = row * tl.num_programs(1) + tile
    tl.store(best_scores + at, tl.max(noisy, 0))
    tl.store(best_ids + at, tile * TILE + tl.argmax(noisy, 0))
