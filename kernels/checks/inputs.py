"""What the checks' inputs are made from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from volery.kernels.interface import (
    Activation,
    DeltaSizes,
    Routing,
)
from volery.kernels.reference import Kernels


@dataclass(frozen=True)
class KernelShape:
    """The sizes that the kernels are specialised for."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    vocab: int
    block_size: int
    two_way: bool = False  # an encoder needs other kernels than a decoder
    activation: Activation = "silu"
    window: int = 0
    sinks: bool = False
    rotary_dim: int = 0  # 0 is all of a head
    v_norm: bool = False
    stores_kv: bool = True
    page_width: int = 0  # of a token's keys in all the layers that share a page, if any do
    routing: Routing | None = None
    expert_width: int = 0
    expert_bias: bool = False
    delta: DeltaSizes | None = None  # in place of attention


def random(k: Kernels, *size: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same values whenever the size is the same."""
    generator = torch.Generator().manual_seed(sum(size))
    return torch.randn(size, generator=generator).to(k.device, dtype or k.dtype)
