"""The cases of the kernels through which a sequence's tokens see each other."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from volery.kernels.checks.inputs import KernelShape, random
from volery.kernels.int8_kv import SCALE_BYTES, codes_and_scales, to_int8
from volery.kernels.interface import DeltaWeights, PagedBatch
from volery.kernels.reference import Kernels

# (queries, keys) of each sequence: decodes, a whole prompt and a prompt's later chunk.
_SEQUENCES = ((1, 1), (1, 150), (37, 37), (70, 141), (1, 17), (2, 5))


def _paged_batch(k: Kernels, shape: KernelShape) -> tuple[PagedBatch, Tensor]:
    """_SEQUENCES on shuffled blocks, and a cache that holds NaN in every slot but theirs."""
    size = shape.block_size
    table_starts = [0, *accumulate(-(-keys // size) for _, keys in _SEQUENCES)]
    blocks = table_starts.pop() + 1
    table = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).tolist()
    used = torch.zeros(blocks * size, dtype=torch.bool)
    positions: list[int] = []
    slots: list[int] = []
    for (queries, keys), start in zip(_SEQUENCES, table_starts, strict=True):
        own = [table[start + i // size] * size + i % size for i in range(keys)]
        used[own] = True
        positions += range(keys - queries, keys)
        slots += own[-queries:]
    query_starts = [0, *accumulate(queries for queries, _ in _SEQUENCES)]
    batch = PagedBatch.of(
        k.device,
        positions=positions,
        slots=slots,
        query_starts=query_starts,
        kv_lens=[keys for _, keys in _SEQUENCES],
        table_starts=table_starts,
        block_table=table,
    )
    content = random(k, 2, blocks, shape.kv_heads, size, shape.head_dim)
    content.masked_fill_(~used.view(blocks, 1, size, 1).to(k.device), torch.nan)
    return batch, _cache_of(k, shape, content)


def _cache_of(k: Kernels, shape: KernelShape, content: Tensor) -> Tensor:
    """At the end of its pages."""
    if shape.int8_kv:
        sizes = *content.shape[:4], shape.head_dim + SCALE_BYTES
        cache = torch.empty(sizes, dtype=torch.int8, device=k.device)
        (codes, scales), (own_codes, own_scales) = codes_and_scales(cache), to_int8(content)
        scales.copy_(own_scales)
        k.keys(codes.copy_(own_codes)).copy_(own_codes[0])
        return cache
    own = content[0, 0].numel()
    pages = content.new_full(
        (*content.shape[:2], shape.page_width * shape.block_size or own), torch.nan
    )
    cache = pages[:, :, -own:].view(content.shape).copy_(content)
    k.keys(cache).copy_(content[0])
    return cache


def _sinks(k: Kernels, shape: KernelShape) -> Tensor | None:
    return 3 + 2 * random(k, shape.heads) if shape.sinks else None


def two_way_attention(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """The batch is padded, with sequences that have no tokens and tokens that are NaN."""
    starts = [0, *accumulate((1, 150, 37, 64, 0, 0))]
    qkv = random(k, starts[-1] + 3, shape.heads + 2 * shape.kv_heads, shape.head_dim)
    qkv[starts[-1] :] = torch.nan
    batch = 1.5 * qkv, torch.tensor(starts, dtype=torch.int32, device=k.device), shape.kv_heads
    return [k.two_way_attention(*batch, reach)[: starts[-1]] for reach in (0, 20)]


def rope_store(k: Kernels, shape: KernelShape) -> list[Tensor]:
    batch, cache = _paged_batch(k, shape)
    qkv = random(
        k, len(batch.slots), (shape.heads + 2 * shape.kv_heads * shape.stores_kv) * shape.head_dim
    )
    angles = random(k, 150, (shape.rotary_dim or shape.head_dim) // 2, dtype=torch.float32)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = 2 + shape.v_norm if shape.stores_kv else 1
    qk_norm = random(k, norms, shape.head_dim) if shape.qk_norm else None
    q = k.rope_store(qkv, cache, batch, rope, qk_norm, 1e-6, shape.stores_kv)
    codes, scales = codes_and_scales(cache) if shape.int8_kv else (cache, cache.new_ones(2))
    return [q, (k.keys(codes) * scales[0]).nan_to_num(1.0), (codes[1] * scales[1]).nan_to_num(1.0)]


def attention(k: Kernels, shape: KernelShape) -> list[Tensor]:
    batch, cache = _paged_batch(k, shape)
    q = 2 * random(k, len(batch.slots), shape.heads, shape.head_dim)
    sinks = _sinks(k, shape)
    if shape.window:  # a short one too, as no sequence here outgrows a real one
        return [k.attention(q, cache, batch, window, sinks) for window in (shape.window, 21)]
    # Candidates of 23 tokens after 9 shared ones, and beams of 1 to 6 tokens in any written slots.
    behind = (batch.positions - 9).clamp(min=0) // 23 * 23
    gaps = torch.stack([torch.full_like(behind, 9), 9 + behind], dim=1)
    suffixes = torch.stack([batch.slots.roll(i) for i in range(6)], dim=1)
    suffixes[::2, 3:] = suffixes[::4, 1:] = -1
    prompts = batch.kv_lens - batch.query_starts.diff() + 1
    beams = batch._replace(kv_lens=prompts, suffixes=suffixes)
    batches = [batch] if shape.int8_kv else [batch, batch._replace(gaps=gaps), beams]
    return [k.attention(q, cache, x, 0, sinks) for x in batches] + _shared_attention(k, shape)


def _shared_attention(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """Two interleaved groups, one of them over a tile's worth, beside a loner and a prompt.

    They are padded twice: a little, and to far more sequences than there are.
    """
    size = shape.block_size
    shared = [-(-70 // size), 1]  # each group's blocks
    kinds = [0, 1, 0, None, 1, *[0] * (64 * shape.kv_heads // shape.heads), None]
    prefixes = [[*range(shared[0])], [shared[0]]]
    tables, fresh = [], sum(shared)
    for kind in kinds:
        tables.append([*([] if kind is None else prefixes[kind]), fresh])
        fresh += 1
    lens = [(len(table) - 1) * size + 1 + i % size for i, table in enumerate(tables)]
    lens[-1] = 3
    members = [[i for i, kind in enumerate(kinds) if kind == group] for group in (0, 1)]
    ints = partial(torch.tensor, dtype=torch.int32, device=k.device)
    content = random(k, 2, fresh, shape.kv_heads, size, shape.head_dim)
    cache = _cache_of(k, shape, content)

    def attend(padding: int, grouped: bool, prompt: int) -> Tensor:
        zeros, tokens = [0] * padding, len(kinds) - 1 + prompt
        batch = PagedBatch(
            positions=ints([]),
            slots=ints([]),
            query_starts=ints([*range(len(kinds)), tokens] + [tokens] * padding),
            kv_lens=ints(lens + zeros),
            table_starts=ints([0, *accumulate(map(len, tables[:-1])), *zeros]),
            block_table=ints([block for table in tables for block in table]),
        )
        if grouped:
            shared_lens = [0 if kind is None else shared[kind] * size for kind in kinds]
            batch = batch._replace(
                members=ints(members[0] + members[1] + zeros),
                group_starts=ints([0, *accumulate(map(len, [*members, []]))]),
                shared_lens=ints(shared_lens + zeros),
            )
        q = 2 * random(k, tokens + padding, shape.heads, shape.head_dim)
        return k.attention(q, cache, batch, 0, _sinks(k, shape))[:tokens]

    return [attend(2, grouped=True, prompt=3), attend(600 // shape.kv_heads, False, prompt=1)]


def delta_net(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """Three padded steps of four sequences, whose states start as NaN. Keys change slowly in the
    first sequence, which is where the solving of a chunk loses the most."""
    sizes = shape.delta
    assert sizes
    floats = partial(random, k, dtype=torch.float32)
    decay = floats(2, sizes.value_heads) - 2
    weights = DeltaWeights(floats(sizes.taps, sizes.channels), decay, floats(sizes.value_dim))
    states = torch.full((6, sizes.state_floats + 16), torch.nan, device=k.device)[:, 16:]
    results, lengths = [], [0] * 5
    for counts in ([37, 1, 2, 16, 0], [1, 19, 1, 2, 0], [1, 1, 1, 1, 0]):
        lengths = list(map(sum, zip(lengths, counts, strict=True)))
        batch = PagedBatch.of(
            k.device,
            **dict.fromkeys(["positions", "slots", "table_starts", "block_table"], ()),
            query_starts=[0, *accumulate(counts)],
            kv_lens=lengths,
            state_slots=[4, 0, 5, 2, 0],
        )
        mixed = random(k, sum(counts) + 1, sizes.input_width)
        mixed[: counts[0], : sizes.channels] += 2 * random(k, sizes.channels)
        gates = random(k, len(mixed), 2 * sizes.value_heads)
        results.append(k.delta_net(mixed, gates, states, batch, weights, sizes, 1e-6)[:-1])
    return results
