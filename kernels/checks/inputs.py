"""What the checks' inputs are made from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from volery.kernels.interface import (
    Activation,
    DeltaSizes,
    Routing,
)
from volery.kernels.quantised import Quantised, WeightKind
from volery.kernels.reference import Kernels

PUBLISHED_KINDS = {
    "int4 in groups": WeightKind("int4", 128, torch.float16),
    "int8 in groups": WeightKind("int8", 32),
    "int8 by row": WeightKind("int8", 0),
    "FP8 by row": WeightKind("fp8", 0, torch.float32),
    "FP8 by block": WeightKind("fp8", 128, torch.float32),
    "MXFP4": WeightKind("fp4", 32),
    "NVFP4": WeightKind("fp4", 16, row_scales=True),
}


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
    int8_kv: bool = False  # with this, it stands for the kernels that use the cache alone
    routing: Routing | None = None
    expert_width: int = 0
    expert_bias: bool = False
    delta: DeltaSizes | None = None  # in place of attention
    weights: WeightKind | None = None  # with this, it stands for those weights' products alone
    lora_rank: int = 0  # with this, it stands for the adapters' kernel alone


def random(k: Kernels, *size: int, dtype: torch.dtype | None = None) -> Tensor:
    """The same values whenever the size is the same."""
    generator = torch.Generator().manual_seed(sum(size))
    return torch.randn(size, generator=generator).to(k.device, dtype or k.dtype)


def random_quantised(kind: WeightKind, *size: int) -> Quantised:
    """On the host. Its values are about 1 / sqrt(in) in size, and `in` must be whole groups."""
    *rows, depth = size
    generator, groups = torch.Generator().manual_seed(sum(size)), depth // (kind.group or depth)

    def below(limit: int, count: int) -> Tensor:
        return torch.randint(limit, (*rows, count), generator=generator, dtype=torch.uint8)

    codes = below(256, depth // 2 if kind.format.endswith("4") else depth)
    if kind.format == "fp8":
        codes[codes & 127 == 127] = 0  # those are NaN
    usual = {"int8": 74, "int4": 6.5, "fp8": 100, "fp4": 3}[kind.format] * depth**0.5
    scales = ((below(100, groups) + 50) / 100 / usual).to(kind.scale_dtype)
    zeros = below(16, groups) if kind.format == "int4" else None
    row_scales = (below(100, 1) + 50) / 100 if kind.row_scales else None
    return Quantised(kind.format, codes, scales, zeros, row_scales)
