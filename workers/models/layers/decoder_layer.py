"""The one definition of a layer.

A GPU runs it as it is, or replays it. For a CPU it is traced into a list of operators that C++
runs, and for a pipeline it is exported and compiled. So it may use only the kernels' methods, and
`+`, `*` and `flatten`; and it may not look at a tensor's values or shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from volery.kernels.interface import PagedBatch
from volery.kernels.reference import Kernels
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers.linear import Fp8Linear, Linear, WeightSource
from volery.workers.models.layers.spec import NORMS, QK_NORMS, LayerSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class DecoderLayer:
    spec: LayerSpec
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None  # [2, head_dim]
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear

    def __call__(
        self,
        k: Kernels,
        x: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        rope: Tensor,
        rows: Tensor | None = None,
        tp_group: TensorParallelGroup | None = None,
    ) -> Tensor:
        """[T, hidden] -> [T, hidden], writing the tokens' keys and values into `cache`.

        In the last layer, `rows` may name the only tokens whose result is wanted.
        """
        eps, scale = self.spec.eps, self.spec.residual_scale
        qkv = self.qkv(k, self.qkv.rms_norm(k, x, self.attention_norm, eps))
        q = k.rope_store(qkv, cache, batch, rope, self.qk_norm, eps)  # [T, heads, head_dim]
        attended = k.attention(q, cache, batch).flatten(1)
        if rows is not None:
            x, attended = x[rows], attended[rows]
        x = self.output.add_to(k, x, attended, scale, tp_group)

        inner = self.gate_up.gated(k, self.gate_up.rms_norm(k, x, self.mlp_norm, eps))
        return self.down.add_to(k, x, inner, scale, tp_group)

    @classmethod
    def load(cls, spec: LayerSpec, read: WeightSource, k: Kernels, shard: Shard) -> Self:
        """`read` takes names within the layer."""

        def on_device(tensor: Tensor) -> Tensor:
            return tensor.to(k.device, k.dtype, copy=True)

        parts: dict[str, Any] = {"qk_norm": None}
        parts |= {name: on_device(read(stored, (spec.hidden,))) for name, stored in NORMS.items()}
        parts |= {name: Linear.load(x, read, k, shard) for name, x in spec.linears.items()}
        if spec.qk_norm:
            parts["qk_norm"] = on_device(torch.stack([read(x, (spec.head_dim,)) for x in QK_NORMS]))
        return cls(spec=spec.for_shard(shard), **parts)

    @classmethod
    def from_tensors(cls, spec: LayerSpec, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`."""
        parts: dict[str, Any] = {name: tensors.get(name) for name in (*NORMS, "qk_norm")}
        for name, linear in spec.linears.items():
            parts[name] = Linear.from_tensors(name, linear.rows, tensors)
        return cls(spec=spec, **parts)

    def tensors(self) -> dict[str, Tensor]:
        """With these as its inputs, one compiled graph serves every layer."""
        found = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        for name in self.spec.linears:
            found |= getattr(self, name).tensors(name)
        return found

    @property
    def has_fp8(self) -> bool:
        return any(isinstance(part, Fp8Linear) for part in vars(self).values())

    def with_fp8(self, k: Kernels, *names: str) -> Self:
        return replace(self, **{name: getattr(self, name).to_fp8(k) for name in names})
