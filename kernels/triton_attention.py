"""Flash attention over pages. triton_kernels.py has the conventions. Internal.

A tile's ROWS are (token, query head) pairs, so the heads of a group share each load of K and V.
Each row carries an online softmax: its highest score so far (`peak`), and relative to that its sum
of weights (`mass`) and its weighted sum of values (`sums`). Scores are in base 2: SCALE includes
log2(e). Grids depend on shapes alone, as a CUDA graph needs.
"""

import triton
import triton.language as tl


@triton.jit
def _find_sequence(
    query_starts: tl.tensor, sequences: tl.int32, tile: tl.int32, TOKENS: tl.constexpr
) -> tl.int32:
    """The last sequence s whose first tile, query_starts[s] // TOKENS + s, is at most `tile`."""
    low = 0
    high = sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) // TOKENS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def _take_pages(
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    begin: tl.int32,
    end: tl.int32,
    own: tl.tensor,
    gap_from: tl.tensor,
    gap_to: tl.tensor,
    GAPS: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a sequence's keys from `begin` up to `end`. Each row sees them up to its `own`."""
    kv_head, d = tl.program_id(1), tl.arange(0, DIM_PAD)[None, :]
    skip_from, skipped = 0, 0
    if GAPS:  # whole tiles of keys that no row sees are skipped
        skip_from = tl.cdiv(tl.max(gap_from), KEYS) * KEYS
        skipped = tl.maximum(tl.min(gap_to) // KEYS * KEYS - skip_from, 0)
    for base in range(begin, end - skipped, KEYS):
        key = base + tl.arange(0, KEYS)
        if GAPS:
            key += tl.where(base >= skip_from, skipped, 0)
        block = tl.load(table + key // BLOCK, mask=key < end, other=0).to(tl.int64)
        at = ((block * KV_HEADS + kv_head) * BLOCK + key % BLOCK)[:, None] * DIM + d
        written = (key < end)[:, None] & (d < DIM)  # an unused slot may hold NaN: never load it
        k = tl.load(keys + at, mask=written, other=0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * SCALE
        seen = key[None, :] <= own[:, None]
        if GAPS:
            seen &= (key[None, :] < gap_from[:, None]) | (key[None, :] >= gap_to[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        v = tl.load(values + at, mask=written, other=0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        mass = mass * shrink + tl.sum(weights, 1)
        peak = new_peak
    return peak, mass, sums


@triton.jit
def _take_part(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, score: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in one key a row, or as one the log-sum-exp and the result of many."""
    higher = tl.maximum(peak, score)
    weight, fade = tl.exp2(score - higher), tl.exp2(peak - higher)
    return higher, mass * fade + weight, sums * fade[:, None] + weight[:, None] * value


@triton.jit(do_not_specialize=["blocks", "groups"])
def shared_prefix(
    q: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    members: tl.tensor,
    group_starts: tl.tensor,
    shared_lens: tl.tensor,
    groups: tl.int32,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for a tile of one group's members, a KV head, and a split of their prefix.

    It writes each row's result and log-sum-exp over that split, as [sequence, head, split], for
    `attention` to merge. The splits keep a GPU busy when the groups are few.
    """
    tokens: tl.constexpr = ROWS // GROUP
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group = _find_sequence(group_starts, groups, tile, tokens)
    start, stop = tl.load(group_starts + group), tl.load(group_starts + group + 1)
    first = start + (tile - start // tokens - group) * tokens
    if first >= stop:
        return

    row, d = tl.arange(0, ROWS), tl.arange(0, DIM_PAD)[None, :]
    real = (row < tokens * GROUP) & (first + row // GROUP < stop)
    live = real[:, None] & (d < DIM)
    sequence = tl.load(members + first + row // GROUP, mask=real, other=0).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    token = tl.load(query_starts + sequence).to(tl.int64)
    at = (token * KV_HEADS * GROUP + head)[:, None] * DIM + d
    queries = tl.load(q + at, mask=live, other=0.0)

    leader, splits = tl.load(members + start), tl.num_programs(2)
    length = tl.load(shared_lens + leader)
    share = tl.cdiv(length, splits * KEYS) * KEYS
    end = tl.minimum(split * share + share, length)
    last = tl.zeros([ROWS], tl.int32) + end - 1
    values = keys + tl.cast(blocks, tl.int64) * (KV_HEADS * BLOCK * DIM)
    peak, mass, sums = _take_pages(
        tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, DIM_PAD], tl.float32), queries, keys, values,
        block_table + tl.load(table_starts + leader), split * share, end, last, last, last,
        False, SCALE, KV_HEADS, DIM, DIM_PAD, BLOCK, KEYS,
    )  # fmt: skip
    place = (sequence * KV_HEADS * GROUP + head) * splits + split
    mass = tl.maximum(mass, 1e-30)  # a split may be empty
    tl.store(parts + place[:, None] * DIM + d, sums / mass[:, None], mask=live)
    tl.store(part_scores + place, peak + tl.log2(mass), mask=real)


@triton.jit(do_not_specialize=["blocks", "sequences", "steps", "splits"])
def attention(
    q: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    gaps: tl.tensor,
    suffixes: tl.tensor,
    shared_lens: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    sequences: tl.int32,
    steps: tl.int32,
    splits: tl.int32,
    DECODE: tl.constexpr,
    GAPS: tl.constexpr,
    SUFFIXES: tl.constexpr,
    SHARED: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for a KV head and a tile of one sequence's queries.

    The DECODE launch takes the sequences with one query and the other launch takes the rest, each
    with its own tile size. With GAPS or SUFFIXES there is no DECODE launch. With SHARED, a member
    of a group goes on from what `shared_prefix` wrote.
    """
    tokens: tl.constexpr = ROWS // GROUP
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    sequence = tile if DECODE else _find_sequence(query_starts, sequences, tile, tokens)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    if DECODE:
        first = 0
        if count != 1:
            return
    else:
        first = (tile - start // tokens - sequence) * tokens
        fewest: tl.constexpr = 1 if GAPS or SUFFIXES else 2
        if (count < fewest) | (first >= count):
            return

    row = tl.arange(0, ROWS)
    d = tl.arange(0, DIM_PAD)[None, :]
    token = first + row // GROUP
    real = (row < tokens * GROUP) & (token < count)
    live = real[:, None] & (d < DIM)
    head = ((start + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    queries = tl.load(q + head[:, None] * DIM + d, mask=live, other=0.0)

    end = tl.load(kv_lens + sequence)
    if SUFFIXES:
        own = tl.zeros([ROWS], tl.int32) + end - 1
    else:
        own = end - count + token  # the last key that each row sees
        end -= tl.maximum(count - first - tokens, 0)
    gap_from, gap_to = own, own
    if GAPS:
        gap_from = tl.load(gaps + 2 * (start + token), mask=real, other=0)
        gap_to = tl.load(gaps + 2 * (start + token) + 1, mask=real, other=end)

    values = keys + tl.cast(blocks, tl.int64) * (KV_HEADS * BLOCK * DIM)
    peak = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, DIM_PAD], tl.float32)
    begin = 0
    if SHARED:
        begin = tl.load(shared_lens + sequence)
    table = block_table + tl.load(table_starts + sequence)
    peak, mass, sums = _take_pages(
        peak, mass, sums, queries, keys, values, table, begin, end, own, gap_from, gap_to,
        GAPS, SCALE, KV_HEADS, DIM, DIM_PAD, BLOCK, KEYS,
    )  # fmt: skip

    if SHARED:
        places = ((sequence * KV_HEADS + kv_head) * GROUP + row % GROUP).to(tl.int64) * splits
        for split in range(tl.where(begin > 0, splits, 0)):
            part = tl.load(parts + (places + split)[:, None] * DIM + d, mask=live, other=0.0)
            part_score = tl.load(part_scores + places + split, mask=real, other=0.0)
            peak, mass, sums = _take_part(peak, mass, sums, part_score, part)

    if SUFFIXES:  # each row has its own key, so there is no matrix product to make
        slots = suffixes + (start + token).to(tl.int64) * steps
        slot = tl.load(slots, mask=real, other=-1)
        step = tl.zeros([ROWS], tl.int32)
        while tl.max(slot) >= 0:
            place = (slot // BLOCK).to(tl.int64) * KV_HEADS + kv_head
            place = (place * BLOCK + slot % BLOCK)[:, None] * DIM + d
            there = (slot >= 0)[:, None] & (d < DIM)
            products = tl.load(keys + place, mask=there, other=0.0).to(tl.float32) * queries
            score = tl.where(slot >= 0, tl.sum(products, 1) * SCALE, -float("inf"))
            value = tl.load(values + place, mask=there, other=0.0)
            peak, mass, sums = _take_part(peak, mass, sums, score, value)
            step += 1
            slot = tl.load(slots + step, mask=(slot >= 0) & (step < steps), other=-1)
    tl.store(out + head[:, None] * DIM + d, sums / mass[:, None], mask=live)
