"""Lays a step's chunks out as the columns of inputs.py."""

from array import array
from collections.abc import Mapping

import numpy as np

from volery.workers.engine.execution.inputs import Columns
from volery.workers.engine.scheduling.output import Chunk
from volery.workers.kv.cache import KVCache
from volery.workers.kv.sequence import Sequence


def step_columns(
    chunks: tuple[Chunk, ...],
    cache: KVCache,
    num_window_tables: int,
    drawn_rows: Mapping[Sequence, int],
    groups: list["array[int]"],
) -> tuple[Columns["array[int]"], "array[int]"]:
    """The columns, and the block table. `groups` are GroupFinder's."""
    token_ids, sources, positions, slots = (array("i") for _ in range(4))
    kv_lens, table_starts = array("i"), array("i")
    windows, table = _window_columns(chunks if num_window_tables else (), cache, num_window_tables)
    query_starts, size = array("i", [0]), cache.layout.block_size
    for chunk in chunks:
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        blocks, last = sequence.block_ids, end - 1
        if start < last:
            token_ids += sequence.token_ids[start:last]
            token_ids.extend(chunk.draft[:-1])
            sources += array("i", [-1]) * (last - start)
            positions.extend(range(start, last))
            slots.extend([blocks[i // size] * size + i % size for i in range(start, last)])
        if chunk.draft or last < len(sequence.token_ids):
            token_ids.append(chunk.draft[-1] if chunk.draft else sequence.token_ids[last])
            sources.append(-1)
        else:
            token_ids.append(0)
            sources.append(drawn_rows[sequence])
        positions.append(last)
        slots.append(blocks[last // size] * size + last % size)
        query_starts.append(len(token_ids))
        kv_lens.append(end)
        table_starts.append(len(table))
        table += blocks
    members, group_starts, shared_lens = groups
    columns = Columns(
        token_ids=token_ids,
        sources=sources,
        adapter_slots=_adapter_slots(chunks),
        positions=positions,
        slots=slots,
        query_starts=query_starts,
        kv_lens=kv_lens,
        table_starts=table_starts,
        members=members,
        group_starts=group_starts,
        shared_lens=shared_lens,
        state_slots=array("i", [chunk.sequence.state_slot for chunk in chunks]),
        **windows,
    )
    return columns, table


def _adapter_slots(chunks: tuple[Chunk, ...]) -> "array[int]":
    slots = array("i")
    if any(chunk.sequence.adapter for chunk in chunks):
        for chunk in chunks:
            slots += array("i", [chunk.sequence.adapter_slot]) * (chunk.end - chunk.start)
    return slots


def _window_columns(
    chunks: tuple[Chunk, ...], cache: KVCache, num_tables: int
) -> tuple[dict[str, "array[int]"], "array[int]"]:
    """Those columns, and the window tables end to end. Each starts with the spare block."""
    lens, starts, places = (array("i") for _ in range(3))
    pages, size, stride = array("i", [cache.spare_block] * num_tables), cache.layout.block_size, 1
    for chunk in chunks:
        first = chunk.sequence.first_window_block
        lens.append(chunk.end - first * size)
        starts.append(stride)
        places.extend([stride - first + i // size for i in range(chunk.start, chunk.end)])
        pages += chunk.sequence.window_pages
        stride = len(pages) // num_tables
    if num_tables > 1:
        pages = array("i", np.asarray(pages).reshape(-1, num_tables).T.tobytes())
    columns = {"window_lens": lens, "window_starts": starts, "window_places": places}
    return columns | {"window_stride": array("i", [stride])}, pages
