"""Flash attention over pages. triton_kernels.py has the conventions.

A tile's ROWS are (token, query head) pairs, so the heads of a group share each load of K and V.
Each row carries an online softmax: its highest score so far (`peak`), and relative to that its sum
of weights (`mass`) and its weighted sum of values (`sums`). Scores are in base 2: SCALE includes
log2(e). Grids depend on shapes alone, as a CUDA graph needs.

`prefill` takes the sequences that have several queries, and `decode` those that have one. A long
run of keys is split among programs (flash-decoding). Each writes a *part*, its result and
log-sum-exp, as [part, head], and `merge` joins them. `shared_prefix` writes further parts, for the
keys that a group of sequences has in common. A request's beams are such a group, and `merge_beams`
adds each beam's own few keys to its parts. `two_way` is an encoder's, and has no pages.
"""

import triton
import triton.language as tl

from volery.kernels.gpu.triton_kernels import find_run


@triton.jit
def _sink(sinks: tl.tensor, head: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """What a head's sink adds to a mass that is relative to `peak`."""
    return tl.exp2(tl.load(sinks + head).to(tl.float32) * 1.44269504 - peak)


@triton.jit
def _scales(places: tl.tensor, there: tl.tensor) -> tl.tensor:
    return tl.load(places.to(tl.pointer_type(tl.float32)), mask=there, other=0.0)


@triton.jit
def _take_tile(
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    written: tl.tensor,
    value_scales: tl.tensor,
    queries: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in [ROWS, KEYS] scores, and the values at those keys' pointers."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    v = tl.load(values, mask=written, other=0.0)
    if value_scales is not None:
        v = (v * value_scales[:, None]).to(queries.dtype)
    sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
    return new_peak, mass * shrink + tl.sum(weights, 1), sums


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
    MASKED: tl.constexpr,
    GAPS: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a sequence's keys from `begin` up to `end`.

    If MASKED, each row sees them up to its `own`. If not, they are whole tiles that all rows see.
    """
    kv_head, d = tl.program_id(1), tl.arange(0, DIM_PAD)[None, :]
    scaled: tl.constexpr = keys.dtype.element_ty == tl.int8  # as int8_kv.py lays it out
    skip_from, skipped = 0, 0
    if GAPS:  # whole tiles of keys that no row sees are skipped
        skip_from = tl.cdiv(tl.max(gap_from), KEYS) * KEYS
        skipped = tl.maximum(tl.min(gap_to) // KEYS * KEYS - skip_from, 0)
    for base in range(begin, end - skipped, KEYS):
        key = base + tl.arange(0, KEYS)
        if GAPS:
            key += tl.where(base >= skip_from, skipped, 0)
        there = key < end if MASKED else tl.full([KEYS], True, tl.int1)
        block = tl.load(table + key // BLOCK, mask=there, other=0).to(tl.int64)
        tile = block * PAGE + kv_head * BLOCK * (DIM + 4 if scaled else DIM)
        at = (tile + key % BLOCK * DIM)[:, None] + d
        written = there[:, None] & (d < DIM)  # an unused slot may hold NaN: never load it
        k = tl.load(keys + at, mask=written, other=0.0).to(queries.dtype)
        scores, value_scales = tl.dot(queries, tl.trans(k), input_precision="ieee"), None
        if scaled:
            scale_at = tile + BLOCK * DIM + key % BLOCK * 4
            scores *= _scales(keys + scale_at, there)[None, :]
            value_scales = _scales(values + scale_at, there)
        if MASKED:
            seen = key[None, :] <= own[:, None]
            if WINDOW > 0:
                seen &= key[None, :] > own[:, None] - WINDOW
            if GAPS:
                seen &= (key[None, :] < gap_from[:, None]) | (key[None, :] >= gap_to[:, None])
            scores = tl.where(seen, scores, -float("inf"))
        peak, mass, sums = _take_tile(
            peak, mass, sums, scores, values + at, written, value_scales, queries, SCALE
        )
    return peak, mass, sums


@triton.jit
def _attend_split(
    queries: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    table: tl.tensor,
    begin: tl.int32,
    end: tl.int32,
    split: tl.int32,
    splits: tl.int32,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's result and log-sum-exp over one of `splits` shares of the keys from `begin`."""
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)
    last = tl.zeros([ROWS], tl.int32) + end - 1
    values = keys + tl.cast(blocks, tl.int64) * PAGE
    peak, mass, sums = _take_pages(
        tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, DIM_PAD], tl.float32), queries, keys, values, table, begin, end,
        last, last, last, True, False, 0, SCALE, DIM, DIM_PAD, BLOCK, PAGE, KEYS,
    )  # fmt: skip
    mass = tl.where(begin < end, mass, 1.0)  # a share may be empty
    return sums / mass[:, None], peak + tl.log2(mass)


@triton.jit(do_not_specialize=["blocks", "sequences"])
def decode(
    q: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    shared_lens: tl.tensor,
    part_starts: tl.tensor,
    part_owners: tl.tensor,
    sequences: tl.int32,
    sinks: tl.tensor,
    SINKS: tl.constexpr,
    WINDOW: tl.constexpr,
    SHARED: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for a KV head and a part of a sequence's own keys.

    A part that is all of its sequence's keys goes straight to the output.
    """
    part, kv_head = tl.program_id(0), tl.program_id(1)
    sequence = tl.load(part_owners + part)
    if sequence >= sequences:
        return
    first = tl.load(part_starts + sequence)
    splits = tl.load(part_starts + sequence + 1) - first
    row, d = tl.arange(0, ROWS), tl.arange(0, DIM_PAD)[None, :]
    live, head = (row < GROUP)[:, None] & (d < DIM), kv_head * GROUP + row
    token = tl.load(query_starts + sequence).to(tl.int64)
    at = (token * KV_HEADS * GROUP + head)[:, None] * DIM + d
    shared, end = tl.load(shared_lens + sequence) if SHARED else 0, tl.load(kv_lens + sequence)
    begin = tl.maximum(end - WINDOW, 0) if WINDOW > 0 else shared
    result, score = _attend_split(
        tl.load(q + at, mask=live, other=0.0), keys, blocks,
        block_table + tl.load(table_starts + sequence), begin, end,
        part - first, splits, SCALE, DIM, DIM_PAD, BLOCK, PAGE, ROWS, KEYS,
    )  # fmt: skip
    if (splits == 1) & (shared == 0):
        if SINKS:
            result /= 1 + _sink(sinks, tl.minimum(head, KV_HEADS * GROUP - 1), score)[:, None]
        tl.store(out + at, result, mask=live)
    else:
        place = part.to(tl.int64) * KV_HEADS * GROUP + head
        tl.store(part_scores + place, score, mask=row < GROUP)
        tl.store(parts + place[:, None] * DIM + d, result, mask=live)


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
    BEAMS: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for a tile of one group's members, a KV head and a split of their prefix.

    A member is a sequence, and has a part for each split. With BEAMS, a group is a sequence and
    its tokens are the members.
    """
    tokens: tl.constexpr = ROWS // GROUP
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group = find_run(group_starts, groups, tile, tokens)
    start, stop = tl.load(group_starts + group), tl.load(group_starts + group + 1)
    first = start + (tile - start // tokens - group) * tokens
    if first >= stop:
        return

    row, d = tl.arange(0, ROWS), tl.arange(0, DIM_PAD)[None, :]
    real = (row < tokens * GROUP) & (first + row // GROUP < stop)
    live = real[:, None] & (d < DIM)
    if BEAMS:
        member = first + row // GROUP
        token, leader = member, group
    else:
        member = tl.load(members + first + row // GROUP, mask=real, other=0)
        token, leader = tl.load(query_starts + member), tl.load(members + start)
    head = kv_head * GROUP + row % GROUP
    at = (token.to(tl.int64) * KV_HEADS * GROUP + head)[:, None] * DIM + d
    result, score = _attend_split(
        tl.load(q + at, mask=live, other=0.0), keys, blocks,
        block_table + tl.load(table_starts + leader), 0, tl.load(shared_lens + leader),
        split, tl.num_programs(2), SCALE, DIM, DIM_PAD, BLOCK, PAGE, ROWS, KEYS,
    )  # fmt: skip
    place = (member.to(tl.int64) * tl.num_programs(2) + split) * KV_HEADS * GROUP + head
    tl.store(parts + place[:, None] * DIM + d, result, mask=live)
    tl.store(part_scores + place, score, mask=real)


@triton.jit
def _take_values(
    peak: tl.float32, mass: tl.float32, sums: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.float32, tl.float32, tl.tensor]:
    """Take some scores and their [scores, DIM_PAD] values into one row's online softmax."""
    new_peak = tl.maximum(peak, tl.max(scores))
    weights, shrink = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
    sums = sums * shrink + tl.sum(weights[:, None] * values, 0)
    return new_peak, mass * shrink + tl.sum(weights), sums


@triton.jit
def _take_parts(
    peak: tl.float32,
    mass: tl.float32,
    sums: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    first: tl.int64,
    count: tl.int32,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.float32, tl.float32, tl.tensor]:
    """Take in this program's head of `count` parts."""
    d = tl.arange(0, DIM_PAD)[None, :]
    peak, mass = tl.cast(peak, tl.float32), tl.cast(mass, tl.float32)  # the loop changes them
    for base in range(0, count, TILE):
        part = base + tl.arange(0, TILE)
        place = (first + part) * tl.num_programs(1) + tl.program_id(1)
        scores = tl.load(part_scores + place, mask=part < count, other=-float("inf"))
        there = (part < count)[:, None] & (d < DIM)
        results = tl.load(parts + place[:, None] * DIM + d, mask=there, other=0.0)
        peak, mass, sums = _take_values(peak, mass, sums, scores, results)
    return peak, mass, sums


@triton.jit(do_not_specialize=["shared_splits"])
def merge(
    out: tl.tensor,
    own: tl.tensor,
    own_scores: tl.tensor,
    shared: tl.tensor,
    shared_scores: tl.tensor,
    query_starts: tl.tensor,
    part_starts: tl.tensor,
    shared_lens: tl.tensor,
    shared_splits: tl.int32,
    sinks: tl.tensor,
    SINKS: tl.constexpr,
    SHARED: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for a head of a sequence. It has nothing to do with fewer than two parts."""
    sequence, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first = tl.load(part_starts + sequence)
    num_own, num_shared = tl.load(part_starts + sequence + 1) - first, 0
    if SHARED:
        num_shared = tl.where(tl.load(shared_lens + sequence) > 0, shared_splits, 0)
    if num_own + num_shared < 2:
        return
    peak, mass, sums = _take_parts(
        -1e30, 0.0, tl.zeros([DIM_PAD], tl.float32), own, own_scores,
        first.to(tl.int64), num_own, DIM, DIM_PAD, TILE,
    )  # fmt: skip
    if SHARED:
        peak, mass, sums = _take_parts(
            peak, mass, sums, shared, shared_scores,
            sequence * shared_splits, num_shared, DIM, DIM_PAD, TILE,
        )  # fmt: skip
    if SINKS:
        mass += _sink(sinks, head, peak)
    token, d = tl.load(query_starts + sequence).to(tl.int64), tl.arange(0, DIM_PAD)
    tl.store(out + (token * heads + head) * DIM + d, sums / mass, mask=d < DIM)


@triton.jit(do_not_specialize=["blocks", "splits", "steps"])
def merge_beams(
    q: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_scores: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    suffixes: tl.tensor,
    splits: tl.int32,
    steps: tl.int32,
    sinks: tl.tensor,
    SINKS: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for a head of a beam. No other row has its keys, so there is no tile."""
    token, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIM_PAD)
    peak, mass, sums = _take_parts(
        -1e30, 0.0, tl.zeros([DIM_PAD], tl.float32), parts, part_scores,
        token * splits, splits, DIM, DIM_PAD, TILE,
    )  # fmt: skip
    at = (token * KV_HEADS * GROUP + head) * DIM + d
    query = tl.load(q + at, mask=d < DIM, other=0.0).to(tl.float32) * SCALE
    values = keys + tl.cast(blocks, tl.int64) * PAGE
    step = tl.arange(0, TILE)
    slot = tl.load(suffixes + token * steps + step, mask=step < steps, other=-1)
    while tl.max(slot) >= 0:
        place = (slot // BLOCK).to(tl.int64) * PAGE + (head // GROUP * BLOCK + slot % BLOCK) * DIM
        place = place[:, None] + d[None, :]
        there = (slot >= 0)[:, None] & (d < DIM)[None, :]
        products = tl.load(keys + place, mask=there, other=0.0) * query[None, :]
        scores = tl.where(slot >= 0, tl.sum(products, 1), -float("inf"))
        own = tl.load(values + place, mask=there, other=0.0)
        peak, mass, sums = _take_values(peak, mass, sums, scores, own)
        step += TILE
        slot = tl.load(suffixes + token * steps + step, mask=step < steps, other=-1)
    if SINKS:
        mass += _sink(sinks, head, peak)
    tl.store(out + at, sums / mass, mask=d < DIM)


@triton.jit(do_not_specialize=["blocks", "sequences"])
def prefill(
    q: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    blocks: tl.int32,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    block_table: tl.tensor,
    gaps: tl.tensor,
    sequences: tl.int32,
    sinks: tl.tensor,
    SINKS: tl.constexpr,
    WINDOW: tl.constexpr,
    GAPS: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for a KV head and a tile of one sequence's queries.

    With GAPS it takes the one-token sequences too. A sequence's last tiles have the most keys, and
    go first.
    """
    tokens: tl.constexpr = ROWS // GROUP
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    sequence = find_run(query_starts, sequences, tile, tokens)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    first = (tile - start // tokens - sequence) * tokens
    fewest: tl.constexpr = 1 if GAPS else 2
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
    own = end - count + token  # the last key that each row sees
    clear = end - count + first + 1  # every row sees the keys before this one
    end -= tl.maximum(count - first - tokens, 0)
    gap_from, gap_to = own, own
    if GAPS:
        gap_from = tl.load(gaps + 2 * (start + token), mask=real, other=0)
        gap_to = tl.load(gaps + 2 * (start + token) + 1, mask=real, other=end)
        clear = tl.min(tl.where(real, tl.minimum(gap_from, clear), clear))
    if WINDOW > 0:  # no row sees those before it
        clear = tl.maximum(clear - WINDOW, 0)
    else:
        clear = clear // KEYS * KEYS if ROWS >= 64 else 0

    values = keys + tl.cast(blocks, tl.int64) * PAGE
    table = block_table + tl.load(table_starts + sequence)
    peak, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, DIM_PAD], tl.float32)
    if SINKS:  # as if it were the first key
        peak = tl.load(sinks + kv_head * GROUP + row % GROUP).to(tl.float32) * 1.44269504
        mass += 1
    if ROWS >= 64 and WINDOW == 0:  # beside products this fast, the masks count
        peak, mass, sums = _take_pages(
            peak, mass, sums, queries, keys, values, table, 0, clear,
            own, own, own, False, False, 0, SCALE, DIM, DIM_PAD, BLOCK, PAGE, KEYS,
        )  # fmt: skip
    peak, mass, sums = _take_pages(
        peak, mass, sums, queries, keys, values, table, clear, end,
        own, gap_from, gap_to, True, GAPS, WINDOW, SCALE, DIM, DIM_PAD, BLOCK, PAGE, KEYS,
    )  # fmt: skip
    if WINDOW > 0:
        mass = tl.maximum(mass, 1e-30)  # a row past the end may have seen nothing
    tl.store(out + head[:, None] * DIM + d, sums / mass[:, None], mask=live)


@triton.jit(do_not_specialize=["sequences"])
def two_way(
    qkv: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    sequences: tl.int32,
    REACH: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for a query head and a tile of one sequence's tokens, which are its rows."""
    tile, head = tl.program_id(0), tl.program_id(1)
    sequence = find_run(starts, sequences, tile, ROWS)
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    first = (tile - start // ROWS - sequence) * ROWS
    if first >= count:
        return

    width: tl.constexpr = (GROUP + 2) * KV_HEADS * DIM
    qkv += start.to(tl.int64) * width
    token, d = first + tl.arange(0, ROWS), tl.arange(0, DIM_PAD)[None, :]
    live = (token < count)[:, None] & (d < DIM)
    queries = tl.load(qkv + token[:, None] * width + head * DIM + d, mask=live, other=0.0)
    keys = qkv + (GROUP * KV_HEADS + head // GROUP) * DIM
    begin, end = 0, count
    if REACH > 0:
        begin, end = tl.maximum(first - REACH, 0), tl.minimum(first + ROWS + REACH, count)

    peak, mass = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, DIM_PAD], tl.float32)
    for base in range(begin, end, KEYS):
        key = base + tl.arange(0, KEYS)
        at, written = keys + key[:, None] * width + d, (key < end)[:, None] & (d < DIM)
        k = tl.load(at, mask=written, other=0.0)
        seen = (key < end)[None, :]
        if REACH > 0:
            seen = seen & (tl.abs(token[:, None] - key[None, :]) <= REACH)
        scores = tl.where(seen, tl.dot(queries, tl.trans(k), input_precision="ieee"), -float("inf"))
        peak, mass, sums = _take_tile(
            peak, mass, sums, scores, at + KV_HEADS * DIM, written, None, queries, SCALE
        )
    place = (start + token).to(tl.int64) * (GROUP * KV_HEADS) + head
    result = sums / tl.maximum(mass, 1e-30)[:, None]  # a row past the end may have seen nothing
    tl.store(out + place[:, None] * DIM + d, result, mask=live)
