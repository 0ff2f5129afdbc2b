"""A causal model, and its forward pass. T is the number of tokens in a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.cpu.operator_list import OperatorList
from volery.kernels.interface import Lora, PagedBatch
from volery.kernels.quantised import Weight, as_tensors
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.models.layers.attention import PagedAttention, Recurrence
from volery.workers.models.layers.ends import embed, lm_logits
from volery.workers.models.layers.linear import MixedDelta
from volery.workers.models.layers.token_inputs import TokenInputs
from volery.workers.models.network import Network


@dataclass(frozen=True, eq=False)
class Decoder(Network):
    """With a `tp_group`, it is one rank's part. Only rank 0 has the embedding and the head."""

    embedding: Tensor  # packed
    final_norm: Tensor
    head: Weight  # perhaps `embedding` itself; unused unless it generates
    ropes: tuple[Tensor, ...]  # each layer's table
    token_inputs: TokenInputs | None = None
    tp_group: TensorParallelGroup | None = None
    loras: Sequence[Mapping[str, Lora]] = ()  # an AdapterBank's layers
    folder: Path | None = None  # of its checkpoint

    @property
    def max_context(self) -> int:
        return len(self.ropes[0])

    @property
    def weight_bytes(self) -> int:
        tensors = [self.embedding, self.final_norm, *as_tensors("", self.head).values()]
        tensors += [x for layer in self.layers for x in layer.tensors().values()]
        if inputs := self.token_inputs:
            tensors += [inputs.table, *inputs.projection.tensors("").values()]
        return sum({id(x): x.nbytes for x in tensors}.values())

    def forward(
        self,
        token_ids: Tensor,
        batches: Sequence[PagedBatch],
        caches: list[Tensor],
        adapter_slots: Tensor | None = None,
    ) -> Tensor:
        """[T] -> [T, hidden], before the final norm.

        There is a batch for each of paging.py's tables, and a cache or the states for each layer.
        With `loras`, each token has one of their slots, or -1.
        """
        k, layer, inputs = self.kernels, self.config.layer, None
        if self.tp_group and self.tp_group.rank:
            x = token_ids.new_empty(len(token_ids), layer.hidden, dtype=k.dtype)
            if layer.token_input:
                inputs = x.new_empty(len(self.layers), len(x), layer.token_input)
        else:
            x = embed(k, self.config.vocabulary, token_ids, self.embedding)
            inputs = self.token_inputs(k, token_ids, x, layer.eps) if self.token_inputs else None
        if self.tp_group:
            self.tp_group.broadcast(x)
            if inputs is not None:
                self.tp_group.broadcast(inputs)
        own = () if inputs is None else inputs.unbind()
        if run := self._layers_in_one_call:
            fields: list[Any] = [field for batch in batches for field in batch]
            return run([x, *fields, *caches, *own, adapter_slots])
        return self._run_layers(x, batches, caches, own, adapter_slots)

    def logits(self, hidden: Tensor) -> Tensor:
        """[R, hidden] -> float32 [R, vocab]. Pass only the rows that are needed."""
        spec = self.config.vocabulary
        return lm_logits(self.kernels, spec, hidden, self.final_norm, self.head)

    def _run_layers(
        self,
        x: Tensor,
        batches: Sequence[PagedBatch],
        caches: list[Tensor],
        inputs: Sequence[Tensor],
        adapter_slots: Any,
    ) -> Tensor:
        k, planned = self.kernels, {}
        for i, (layer, place) in enumerate(zip(self.layers, self.config.pages.places, strict=True)):
            batch, spec = batches[place.table], layer.spec
            if (
                not spec.delta and bool(spec.window) not in planned
            ):  # all windows have equal lengths
                planned[bool(spec.window)] = k.plan_attention(batch, spec.kv_heads).plan
            mixer = (
                Recurrence(caches[i], batch)
                if spec.delta
                else PagedAttention(
                    caches[i], batch._replace(plan=planned[bool(spec.window)]), self.ropes[i]
                )
            )
            if self.loras:
                deltas = {
                    name: MixedDelta(own, adapter_slots) for name, own in self.loras[i].items()
                }
                layer = layer.with_deltas(deltas)
            x = layer(
                k, x, mixer, tp_group=self.tp_group, token_input=inputs[i] if inputs else None
            )
        return x

    @cached_property
    def _layers_in_one_call(self) -> OperatorList | None:
        """C++ has neither collectives nor FP8."""
        needs_python = self.tp_group or any(layer.has_fp8 for layer in self.layers)
        if needs_python or not isinstance(self.kernels, CpuKernels):
            return None
        batch, each = PagedBatch._make([None] * len(PagedBatch._fields)), [None] * len(self.layers)
        batches = [batch] * (1 + self.config.pages.num_window_tables)
        return OperatorList(
            self._run_layers, None, batches, each, each if self.token_inputs else [], None
        )
