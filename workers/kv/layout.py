"""The shape of a KV cache. Each layer has one tensor: keys, then values, block by block."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from volery.workers.models.decoder import Decoder


class KVLayout(NamedTuple):
    num_layers: int
    kv_heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, decoder: Decoder, block_size: int, dtype: torch.dtype | None = None) -> "KVLayout":
        layer, kernels = decoder.config.layer, decoder.kernels
        return cls(
            num_layers=len(decoder.layers),
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            block_size=block_size,
            dtype=dtype or kernels.dtype,
            device=kernels.device,
        )

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.num_layers * self.kv_heads * self.head_dim * self.dtype.itemsize

    def blocks_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)

    def new_layer(self, num_blocks: int) -> Tensor:
        """It is not cleared, as no kernel uses a slot that has not been written."""
        shape = 2, num_blocks, self.kv_heads, self.block_size, self.head_dim
        return torch.empty(shape, dtype=self.dtype, device=self.device)
