"""A causal model, and its forward pass. T is the number of tokens in a batch."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.cpu.operator_list import OperatorList
from volery.kernels.interface import PagedBatch
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.models.layers.attention import PagedAttention
from volery.workers.models.layers.ends import embed, lm_logits
from volery.workers.models.layers.linear import Linear
from volery.workers.models.network import Network


@dataclass(frozen=True, eq=False)
class Decoder(Network):
    """With a `tp_group`, it is one rank's part. Only rank 0 has the embedding and the head."""

    embedding: Linear
    final_norm: Tensor
    head: Linear  # `embedding` itself if they are tied; unused unless it generates
    rope: Tensor
    tp_group: TensorParallelGroup | None = None

    @property
    def max_context(self) -> int:
        return len(self.rope)

    @property
    def weight_bytes(self) -> int:
        tensors = [self.embedding.weight, self.head.weight, self.final_norm]
        tensors += [x for layer in self.layers for x in layer.tensors().values()]
        return sum({id(x): x.nbytes for x in tensors}.values())

    def forward(self, token_ids: Tensor, batch: PagedBatch, caches: list[Tensor]) -> Tensor:
        """[T] -> [T, hidden], before the final norm. There is a cache for each layer."""
        if self.tp_group and self.tp_group.rank:
            x = self.final_norm.new_empty(len(token_ids), self.config.layer.hidden)
        else:
            x = embed(self.kernels, self.config.vocabulary, token_ids, self.embedding.weight)
        if self.tp_group:
            self.tp_group.broadcast(x)
        return (self._layers_in_one_call or self._run_layers)(x, batch, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        """[R, hidden] -> float32 [R, vocab]. Pass only the rows that are needed."""
        spec = self.config.vocabulary
        return lm_logits(self.kernels, spec, hidden, self.final_norm, self.head.weight)

    def _run_layers(self, x: Tensor, batch: PagedBatch, caches: list[Tensor]) -> Tensor:
        batch = self.kernels.plan_attention(batch, self.config.layer.kv_heads)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(
                self.kernels, x, PagedAttention(cache, batch, self.rope), tp_group=self.tp_group
            )
        return x

    @cached_property
    def _layers_in_one_call(self) -> OperatorList | None:
        """C++ has neither collectives nor FP8."""
        needs_python = self.tp_group or any(layer.has_fp8 for layer in self.layers)
        if needs_python or not isinstance(self.kernels, CpuKernels):
            return None
        return OperatorList(self._run_layers, num_caches=len(self.layers))
