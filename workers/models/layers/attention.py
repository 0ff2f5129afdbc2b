"""The two ways in which a layer's tokens see each other.

Each takes [T, q, k and v] and gives [T, heads, head_dim].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from volery.kernels.interface import PagedBatch
from volery.kernels.reference import Kernels, rotate
from volery.workers.models.layers.spec import LayerSpec


class PagedAttention(NamedTuple):
    """A decoder's. It also writes the tokens' keys and values into the cache."""

    cache: Tensor
    batch: PagedBatch
    rope: Tensor

    def __call__(self, k: Kernels, spec: LayerSpec, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        q = k.rope_store(qkv, self.cache, self.batch, self.rope, qk_norm, spec.eps)
        return k.attention(q, self.cache, self.batch)


class TwoWayAttention(NamedTuple):
    """An encoder's. Nothing outlives the layer."""

    starts: Tensor  # of each sequence, and then the last one's end
    positions: Tensor | None  # these two are for a rotary layer
    rope: Tensor | None

    def __call__(self, k: Kernels, spec: LayerSpec, qkv: Tensor, qk_norm: Tensor | None) -> Tensor:
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        if self.rope is not None:
            q, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
            if qk_norm is not None:
                q = k.rms_norm(q.contiguous(), qk_norm[0], spec.eps)
                keys = k.rms_norm(keys.contiguous(), qk_norm[1], spec.eps)
            turns = self.rope[self.positions]
            heads = torch.cat([rotate(q, turns), rotate(keys, turns), values], dim=1)
        return k.two_way_attention(heads, self.starts, spec.kv_heads, spec.reach)
