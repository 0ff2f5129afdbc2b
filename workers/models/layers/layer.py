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

from volery.kernels.interface import Fp8
from volery.kernels.reference import Kernels
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers.attention import PagedAttention, TwoWayAttention
from volery.workers.models.layers.linear import Fp8Linear, Linear, WeightSource
from volery.workers.models.layers.spec import QK_NORMS, LayerSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    spec: LayerSpec
    attention_norm: Tensor | None = None
    attention_norm_bias: Tensor | None = None
    qkv: Linear
    qk_norm: Tensor | None = None  # [2, head_dim]
    output: Linear
    mlp_norm: Tensor
    mlp_norm_bias: Tensor | None = None
    gate_up: Linear
    down: Linear

    def __call__(
        self,
        k: Kernels,
        x: Tensor,
        attention: PagedAttention | TwoWayAttention,
        rows: Tensor | None = None,
        tp_group: TensorParallelGroup | None = None,
    ) -> Tensor:
        """[T, hidden] -> [T, hidden].

        In the last layer, `rows` may name the only tokens whose result is wanted.
        """
        spec = self.spec

        def enter(
            x: Tensor, into: Linear, norm: Tensor | None, bias: Tensor | None
        ) -> Tensor | Fp8:
            if norm is None or spec.post_norm:
                return x
            if spec.norm == "rms":
                return into.rms_norm(k, x, norm, spec.eps)
            return k.layer_norm(x, None, norm, bias, spec.eps)

        def leave(
            x: Tensor, y: Tensor | Fp8, through: Linear, norm: Tensor | None, bias: Tensor | None
        ) -> Tensor:
            if norm is not None and spec.post_norm:
                return k.layer_norm(through(k, y), x, norm, bias, spec.eps)
            return through.add_to(k, x, y, spec.residual_scale, tp_group)

        norm = self.attention_norm, self.attention_norm_bias
        qkv = self.qkv(k, enter(x, self.qkv, *norm))
        attended = attention(k, spec, qkv, self.qk_norm).flatten(1)
        if rows is not None:
            x, attended = x[rows], attended[rows]
        x = leave(x, attended, self.output, *norm)

        norm = self.mlp_norm, self.mlp_norm_bias
        inner = enter(x, self.gate_up, *norm)
        if spec.activation == "gelu":
            inner = self.gate_up.gelu(k, inner, spec.gated)
        else:
            inner = self.gate_up.gated(k, inner)
        return leave(x, inner, self.down, *norm)

    @classmethod
    def load(cls, spec: LayerSpec, read: WeightSource, k: Kernels, shard: Shard) -> Self:
        """`read` takes names within the layer."""

        def on_device(tensor: Tensor) -> Tensor:
            return tensor.to(k.device, k.dtype, copy=True)

        parts: dict[str, Any] = {
            name: on_device(read(stored, (spec.hidden,))) for name, stored in spec.norms.items()
        }
        parts |= {name: Linear.load(x, read, k, shard) for name, x in spec.linears.items()}
        if spec.qk_norm:
            parts["qk_norm"] = on_device(torch.stack([read(x, (spec.head_dim,)) for x in QK_NORMS]))
        return cls(spec=spec.for_shard(shard), **parts)

    @classmethod
    def from_tensors(cls, spec: LayerSpec, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`."""
        parts: dict[str, Any] = {name: tensors.get(name) for name in (*spec.norms, "qk_norm")}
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
