"""The shape of a KV cache. Each layer has one tensor: keys, then values, block by block."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from volery.kernels.int8_kv import SCALE_BYTES
from volery.workers.models.decoder import Decoder
from volery.workers.models.layers.spec import LayerSpec
from volery.workers.options import EngineOptions


class KVLayout(NamedTuple):
    layers: tuple[LayerSpec, ...]
    block_size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, decoder: Decoder, block_size: int, dtype: torch.dtype | None = None) -> "KVLayout":
        kernels = decoder.kernels
        return cls(decoder.config.layers, block_size, dtype or kernels.dtype, kernels.device)

    @classmethod
    def of_engine(cls, decoder: Decoder, options: EngineOptions) -> "KVLayout":
        dtype = None if options.kv_dtype == "auto" else getattr(torch, options.kv_dtype)
        return cls.of(decoder, options.block_size, dtype)

    @property
    def bytes_per_token(self) -> int:
        widths = (x.kv_heads * self.head_width(x.head_dim) for x in self.layers if x.kv_width)
        return 2 * sum(widths) * self.dtype.itemsize

    def head_width(self, head_dim: int) -> int:
        """The elements that a key takes, with any scale."""
        return head_dim + (SCALE_BYTES if self.dtype == torch.int8 else 0)

    def block_elements(self, kv_width: int) -> int:
        """Enough for a block's keys, whichever layers' they are."""
        narrowest = math.gcd(*(x.head_dim for x in self.layers if x.kv_width))
        return kv_width // narrowest * self.head_width(narrowest) * self.block_size

    @property
    def state_floats(self) -> int:
        """Of one sequence, in all the recurrent layers."""
        return sum(layer.delta.state_floats for layer in self.layers if layer.delta)

    def blocks_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self.block_size)

    def new_layer(self, layer: LayerSpec, num_blocks: int) -> Tensor:
        """It is not cleared, as no kernel uses a slot that has not been written."""
        shape = 2, num_blocks, layer.kv_heads, self.block_size, self.head_width(layer.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)
