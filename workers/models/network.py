"""A whole model on its device: what decoders and encoders have in common, and the encoder."""

from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor

from volery.kernels.reference import Kernels
from volery.workers.models.config import ModelConfig
from volery.workers.models.layers.layer import Layer


@dataclass(frozen=True, eq=False)
class Network:
    config: ModelConfig
    kernels: Kernels
    layers: list[Layer]
    adapter: str = field(default="", kw_only=True)  # the digest of one that its layers have

    @property
    def on_gpu(self) -> bool:
        return self.kernels.device.type == "cuda"

    def with_fp8(self, *linears: str) -> Self:
        """With its own copy of the named matrices of each layer. It shares the rest."""
        return replace(self, layers=[x.with_fp8(self.kernels, *linears) for x in self.layers])


@dataclass(frozen=True, eq=False)
class Encoder(Network):
    """Its tokens see both ways, so it has no KV cache, and only pipelines run it."""

    ends: dict[str, Tensor]  # those of VocabularySpec.stored_shapes, with _ for each dot
