"""The 8-bit KV cache. Each key and each value has a scale of its own. Internal.

The cache's last dimension is head_dim + SCALE_BYTES, though only to give the size. What a head has
of a block is all its codes, as in any other cache, and then its block_size float32 scales.
"""

import torch
from torch import Tensor

SCALE_BYTES = 4


def head_dim_of(cache: Tensor) -> int:
    """Of a cache of any type."""
    return cache.shape[4] - (SCALE_BYTES if cache.dtype == torch.int8 else 0)


def codes_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views that end in [block_size, head_dim] and in [block_size, 1]."""
    tiles, sizes = cache.flatten(3), (cache.shape[3], head_dim_of(cache))
    codes, scales = tiles.tensor_split([sizes[0] * sizes[1]], dim=3)
    return codes.unflatten(3, sizes), scales.view(torch.float32)[..., None]


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (x / scales).round().to(torch.int8), scales
