"""The cache of an engine whose model has windows or recurrent layers: one tensor of equal pages,
as models/paging.py shares them out, and a slot for each running sequence's state."""

import math

import torch
from torch import Tensor

from volery.workers.devices import upload
from volery.workers.kv.cache import KVCache
from volery.workers.kv.layout import KVLayout
from volery.workers.kv.snapshots import SnapshotBlocks
from volery.workers.kv.windows import WindowBlocks
from volery.workers.models.paging import PagePlan


def block_bytes(layout: KVLayout, plan: PagePlan) -> int:
    """Of the pages that hold one block's KV in every layer."""
    return _page_bytes(layout, plan) * (plan.has_full_layers + plan.num_window_tables)


def snapshot_pages(layout: KVLayout, plan: PagePlan) -> int:
    return math.ceil(4 * layout.state_floats / _page_bytes(layout, plan))


def _page_bytes(layout: KVLayout, plan: PagePlan) -> int:
    return 2 * layout.block_elements(plan.width) * layout.dtype.itemsize


class PagePool(KVCache):
    """An attention layer's entry in `layers` is a view of the pages, and a recurrent one's of the
    slots."""

    def __init__(
        self, layout: KVLayout, plan: PagePlan, num_blocks: int, num_slots: int, step_tokens: int
    ) -> None:
        self.layout, self.num_blocks, size = layout, num_blocks, layout.block_size
        self._window_entries = 0
        if plan.window:
            self.blocks = windows = WindowBlocks(
                num_blocks,
                size,
                window=plan.window,
                num_tables=plan.num_window_tables,
                has_full_layers=plan.has_full_layers,
                step_tokens=step_tokens,
            )
            self._window_entries = plan.num_window_tables * (windows.most_window_blocks + 1)
        else:
            self.blocks = SnapshotBlocks(
                num_blocks, size, snapshot_pages=snapshot_pages(layout, plan), num_slots=num_slots
            )
        self.spare_block = num_blocks * (plan.has_full_layers + plan.num_window_tables)
        self._pages = torch.empty(
            2,
            self.spare_block + 1,
            layout.block_elements(plan.width),
            dtype=layout.dtype,
            device=layout.device,
        )
        slot_floats = snapshot_pages(layout, plan) * _page_bytes(layout, plan) // 4
        self._slots = torch.empty(num_slots, slot_floats, dtype=torch.float32, device=layout.device)
        self.layers, at = [], 0
        for x, (_, offset) in zip(layout.layers, plan.places, strict=True):
            if x.delta:
                self.layers.append(self._slots[:, at : (at := at + x.delta.state_floats)])
            else:
                shape = x.kv_heads, size, layout.head_width(x.head_dim)
                own = self._pages.narrow(2, layout.block_elements(offset), math.prod(shape))
                self.layers.append(own.unflatten(2, shape))

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes + self._slots.nbytes

    @property
    def paged_tensors(self) -> list[Tensor]:
        return [self._pages]

    def table_entries(self, length: int) -> int:
        return self.layout.blocks_for(min(length, self.blocks.max_length)) + self._window_entries

    def copy_states(self, copies: Tensor) -> None:
        """On the host, a row for each StateCopy: its fields, end to end."""
        halves = self._pages.flatten(0, 1).view(torch.int64)  # all pages' keys, then their values
        pages = copies[:, 2:]
        places = upload(
            torch.cat([pages, pages + self._pages.shape[1]], 1), torch.long, halves.device
        )
        for (saves, slot), own in zip(copies[:, :2].tolist(), places, strict=True):
            state = self._slots[slot].view(torch.int64).view(len(own), -1)
            if saves:
                halves.index_copy_(0, own, state)
            else:
                torch.index_select(halves, 0, own, out=state)
