"""Attention in plain torch. `Kernels` says what each form computes."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.int8_kv import codes_and_scales
from volery.kernels.interface import PagedBatch

QUERY_SLICE = 64  # so many queries are scored at a time, to bound the memory


def two_way(qkv: Tensor, starts: Tensor, kv_heads: int, reach: int) -> Tensor:
    sizes = [qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads]
    out = qkv.new_empty(len(qkv), sizes[0], qkv.shape[2])
    for start, end in pairwise(starts.tolist()):
        q, k, v = qkv[start:end].transpose(0, 1)[None].split(sizes, dim=1)
        index = torch.arange(end - start, device=qkv.device)
        for rows in index.split(QUERY_SLICE):
            seen = (rows[:, None] - index).abs() <= reach if reach else None
            result = F.scaled_dot_product_attention(q[:, :, rows], k, v, seen, enable_gqa=True)
            out[start + rows] = result[0].transpose(0, 1)
    return out


def paged(q: Tensor, cache: Tensor, batch: PagedBatch, window: int, sinks: Tensor | None) -> Tensor:
    out, gaps, suffixes = torch.empty_like(q), batch.gaps, batch.suffixes
    grouped = _attend_groups(out, q, cache, batch) if sinks is None else ()
    starts = batch.query_starts.tolist()
    for sequence, kv_len in enumerate(batch.kv_lens.tolist()):
        if sequence in grouped:
            continue
        start, end = starts[sequence : sequence + 2]
        index, slots = torch.arange(kv_len, device=q.device), _slots(cache, batch, sequence)
        if suffixes is not None:
            own = suffixes[start:end]
            slots = torch.cat([slots, own[own >= 0].unique()])
        k, v = (x.to(q.dtype) for x in _gather(cache, slots))
        if sinks is not None:
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        for first in range(start, end, QUERY_SLICE):
            last = min(first + QUERY_SLICE, end)
            if suffixes is None:
                behind = index[kv_len - (end - first) : kv_len - (end - last), None] - index
                seen = (behind >= 0) & (behind < (window or kv_len))
            else:
                seen = (suffixes[first:last, :, None] == slots).any(1)
                seen[:, :kv_len] = True
            if gaps is not None:
                seen &= (index < gaps[first:last, :1]) | (index >= gaps[first:last, 1:])
            if sinks is not None:  # the last key is zero, so its score is what the mask adds
                hidden = torch.where(seen, 0, -torch.inf).expand(len(sinks), -1, -1)
                sunk = sinks[:, None, None].expand(-1, last - first, 1)
                seen = torch.cat([hidden, sunk], dim=2).to(q.dtype)
            out[first:last] = F.scaled_dot_product_attention(
                q[None, first:last].transpose(1, 2), k[None], v[None], seen, enable_gqa=True
            )[0].transpose(0, 1)
    return out


def _attend_groups(out: Tensor, q: Tensor, cache: Tensor, batch: PagedBatch) -> set[int]:
    """Fill in the rows of the sequences that are in groups, and return those sequences."""
    if batch.members is None or batch.group_starts is None or batch.shared_lens is None:
        return set()
    starts = batch.group_starts.tolist()
    for members in (batch.members[a:b] for a, b in pairwise(starts) if a < b):
        rows, shared = batch.query_starts[members], int(batch.shared_lens[members[0]])
        prefix = _slots(cache, batch, int(members[0]))[:shared]
        parts = [_partial(q[some], cache, prefix) for some in rows.split(QUERY_SLICE)]
        results, masses = map(torch.cat, zip(*parts, strict=True))
        for sequence, row, result, mass in zip(
            members.tolist(), rows, results, masses, strict=True
        ):
            own, own_mass = _partial(q[row, None], cache, _slots(cache, batch, sequence)[shared:])
            out[row] = torch.lerp(own[0], result, torch.sigmoid(mass - own_mass[0])).to(q.dtype)
    return set(batch.members[: starts[-1]].tolist())


def _partial(q: Tensor, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over some slots alone, and the log of its softmax's sum, as [T, heads, 1]."""
    k, v = (x.float() for x in _gather(cache, slots))
    by_kv_head = q.float().unflatten(1, (len(k), -1))
    scores = torch.einsum("thgd,hkd->thgk", by_kv_head, k) / q.shape[2] ** 0.5
    result = torch.einsum("thgk,hkd->thgd", scores.softmax(-1), v)
    return result.flatten(1, 2), scores.logsumexp(-1, keepdim=True).flatten(1, 2)


def _slots(cache: Tensor, batch: PagedBatch, sequence: int) -> Tensor:
    size, index = cache.shape[3], torch.arange(int(batch.kv_lens[sequence]), device=cache.device)
    return batch.block_table[batch.table_starts[sequence] + index // size] * size + index % size


def _gather(cache: Tensor, slots: Tensor) -> list[Tensor]:
    """Keys and values, each [kv_heads, slots, head_dim]."""
    blocks, offsets = slots // cache.shape[3], slots % cache.shape[3]
    if cache.dtype != torch.int8:
        return list(cache[:, blocks, :, offsets].permute(1, 2, 0, 3))
    codes, scales = (part[:, blocks, :, offsets] for part in codes_and_scales(cache))
    return list((codes * scales).permute(1, 2, 0, 3))
