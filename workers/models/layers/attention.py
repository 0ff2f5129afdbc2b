"""The ways in which a layer's tokens see each other.

Each takes the first product's result and the layer's plain tensors, and gives [T, ...].
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from volery.kernels.interface import DeltaWeights, PagedBatch
from volery.kernels.reference import Kernels, rotate
from volery.workers.models.layers.spec import LayerSpec


class PagedAttention(NamedTuple):
    """A decoder's. It also writes the tokens' keys and values into the cache."""

    cache: Tensor
    batch: PagedBatch
    rope: Tensor

    def __call__(
        self, k: Kernels, spec: LayerSpec, qkv: Tensor, plain: Mapping[str, Tensor]
    ) -> Tensor:
        norms, stores = plain.get("qk_norm"), spec.kv_from is None
        q = k.rope_store(qkv, self.cache, self.batch, self.rope, norms, spec.eps, stores)
        return k.attention(q, self.cache, self.batch, spec.window, plain.get("sinks"))


class Recurrence(NamedTuple):
    """Gated DeltaNet. It also brings the sequences' states up to date."""

    states: Tensor
    batch: PagedBatch

    def __call__(
        self, k: Kernels, spec: LayerSpec, qkv: Tensor, gates: Tensor, plain: Mapping[str, Tensor]
    ) -> Tensor:
        assert spec.delta
        weights = DeltaWeights(plain["convolution"], plain["decay"], plain["delta_norm"])
        return k.delta_net(qkv, gates, self.states, self.batch, weights, spec.delta, spec.eps)


class TwoWayAttention(NamedTuple):
    """An encoder's. Nothing outlives the layer."""

    starts: Tensor  # of each sequence, and then the last one's end
    positions: Tensor | None  # these two are for a rotary layer
    rope: Tensor | None

    def __call__(
        self, k: Kernels, spec: LayerSpec, qkv: Tensor, plain: Mapping[str, Tensor]
    ) -> Tensor:
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        if self.rope is not None:
            q, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
            if (qk_norm := plain.get("qk_norm")) is not None:
                q = k.rms_norm(q.contiguous(), qk_norm[0], spec.eps)
                keys = k.rms_norm(keys.contiguous(), qk_norm[1], spec.eps)
            turns = self.rope[self.positions]
            heads = torch.cat([rotate(q, turns), rotate(keys, turns), values], dim=1)
        return k.two_way_attention(heads, self.starts, spec.kv_heads, spec.reach)


Mixer = PagedAttention | Recurrence | TwoWayAttention
