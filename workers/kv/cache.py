"""The KV cache of an engine, or of a pipeline's node."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.layout import KVLayout


class KVCache:
    """`layers` are its tensors, and `blocks` says who holds what.

    One more block follows the `num_blocks`. A batch's padding writes its keys and values there.
    """

    def __init__(self, layout: KVLayout, num_blocks: int) -> None:
        self.layout, self.num_blocks = layout, num_blocks
        self.layers: list[Tensor] = []
        for x in layout.layers:
            if x.kv_from is None:
                self.layers.append(layout.new_layer(x, num_blocks + 1))
            else:
                self.layers.append(self.layers[x.kv_from])
        self.spare_block = num_blocks

    @cached_property
    def blocks(self) -> BlockManager:
        """A pipeline needs none, since each of its runs lays its requests out afresh."""
        return BlockManager(self.num_blocks, self.layout.block_size)

    @property
    def num_tokens(self) -> int:
        return self.num_blocks * self.layout.block_size

    @property
    def spare_slot(self) -> int:
        return self.spare_block * self.layout.block_size

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in set(self.layers))

    @property
    def paged_tensors(self) -> list[Tensor]:
        """Between them, all of each page: [2, pages, ...]."""
        return list(dict.fromkeys(self.layers))

    def table_entries(self, length: int) -> int:
        """The most that a sequence of this length has in a step's tables."""
        return min(self.num_blocks, self.layout.blocks_for(length))

    def export_blocks(self, block_ids: Iterable[int]) -> list[Tensor]:
        """Each layer's copy of them."""
        ids = torch.tensor(list(block_ids), device=self.layout.device)
        return [layer.index_select(1, ids) for layer in self.layers]


def import_blocks(layer: Tensor, targets: Tensor, exported: Tensor) -> None:
    """Copy one layer's exported blocks to each row of `targets`. A compiled graph may call it."""
    layer[:, targets] = exported[:, None]
