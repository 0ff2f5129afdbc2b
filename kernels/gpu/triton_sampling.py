"""The sampler's GPU kernels. triton_kernels.py has the conventions."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["of_table", "lengths"])
def penalize(
    logits: tl.tensor,
    of_logits: tl.tensor,
    of_table: tl.tensor,
    lengths: tl.tensor,
    ids: tl.tensor,
    terms: tl.tensor,
    width: tl.int32,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for TILE entries of a row."""
    row, place = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    used = place < tl.load(lengths + row)
    entry = tl.load(of_table + row).to(tl.int64) * width + place
    at = logits + tl.load(of_logits + row).to(tl.int64) * SIZE
    at += tl.load(ids + entry, mask=used, other=0)
    score, factor = tl.load(at, mask=used), tl.load(terms + 2 * entry, mask=used, other=1.0)
    scaled = tl.where(score > 0, tl.div_rn(score, factor), score * factor)
    tl.store(at, scaled + tl.load(terms + 2 * entry + 1, mask=used), mask=used)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an integer of the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _threshold(
    row: tl.tensor,
    floor: tl.float32,
    peak: tl.float32,
    target: tl.float32,
    WEIGHTED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.float32:
    """The highest score, from `floor` up, at which the scores at or above it reach `target`.

    Each counts as one or, if WEIGHTED, as exp(score - peak). A pass over the row tries 16 levels,
    so 8 passes tell any two floats apart. It also draws the range in to the scores that it holds,
    which ends the search as soon as only one is left.
    """
    low = _ordered(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _ordered(peak.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        levels = low + (tl.arange(0, 16) + 1) * ((high - low + 15) // 16)
        levels = tl.minimum(levels, high).to(tl.int32)
        first, last = low.to(tl.int32), high.to(tl.int32)
        totals = tl.zeros([16, TILE], tl.float32)
        least, most = tl.zeros([1, TILE], tl.int32) + last, tl.zeros([1, TILE], tl.int32) + first
        for start in tl.range(0, SIZE, TILE, num_stages=4):
            ids = start + tl.arange(0, TILE)[None, :]
            scores = tl.load(row + ids, mask=ids < SIZE, other=-float("inf"))
            keys = _ordered(scores.to(tl.int32, bitcast=True))
            weights = tl.exp(scores - peak) if WEIGHTED else 1.0
            totals += tl.where(keys >= levels[:, None], weights, 0.0)
            least = tl.minimum(least, tl.where(keys >= first, keys, last))
            most = tl.maximum(most, tl.where(keys <= last, keys, first))
        reached = tl.sum(totals, 1) >= target
        low = tl.maximum(tl.max(tl.where(reached, levels, first)), tl.min(least)).to(tl.int64)
        high = tl.minimum(tl.min(tl.where(reached, last, levels - 1)), tl.max(most)).to(tl.int64)
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize_on_alignment=["top_k", "top_p"])
def score_floor(
    scores: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program a row."""
    row = scores + tl.program_id(0).to(tl.int64) * SIZE
    k, p = tl.load(top_k + tl.program_id(0)), tl.load(top_p + tl.program_id(0))
    wide: tl.constexpr = 4 * TILE  # these loops hold little, so more loads can be under way
    peaks, floors = tl.full([wide], -float("inf"), tl.float32), tl.full([wide], 3e38, tl.float32)
    for start in range(0, SIZE, wide):
        ids = start + tl.arange(0, wide)
        values = tl.load(row + ids, mask=ids < SIZE, other=-float("inf"))
        peaks = tl.maximum(peaks, values)
        floors = tl.where(ids < SIZE, tl.minimum(floors, values), floors)
    peak, floor = tl.max(peaks), tl.min(floors)
    if k < SIZE:
        floor = _threshold(row, floor, peak, k.to(tl.float32), False, SIZE, TILE)
    if p < 1:
        masses = tl.zeros([wide], tl.float32)
        for start in range(0, SIZE, wide):
            ids = start + tl.arange(0, wide)
            values = tl.load(row + ids, mask=ids < SIZE, other=-float("inf"))
            masses += tl.where(values >= floor, tl.exp(values - peak), 0.0)
        floor = _threshold(row, floor, peak, p * tl.sum(masses), True, SIZE, TILE)
    tl.store(out + tl.program_id(0), floor)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit(do_not_specialize_on_alignment=["floor", "keys"])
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
