"""The one definition of a layer.

A GPU runs it as it is, or replays it. For a CPU it is traced into a list of operators that C++
runs, and for a pipeline it is exported and compiled. So it may use only the kernels' methods, and
`+`, `*`, `sigmoid` and `flatten`; and it may not look at a tensor's values or shape.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from volery.kernels.interface import Fp8
from volery.kernels.quantised import Format
from volery.kernels.reference import Kernels
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers import contents, experts
from volery.workers.models.layers.attention import Mixer, Recurrence
from volery.workers.models.layers.linear import Delta, Fp8Linear, Linear
from volery.workers.models.layers.spec import LayerSpec
from volery.workers.models.layers.stored import WeightSource


@dataclass(frozen=True, eq=False)
class Layer:
    """contents.py says which `linears` and `plain` tensors it has."""

    spec: LayerSpec
    linears: Mapping[str, Linear]
    plain: Mapping[str, Tensor]

    def __call__(
        self,
        k: Kernels,
        x: Tensor,
        mixer: Mixer,
        rows: Tensor | None = None,
        tp_group: TensorParallelGroup | None = None,
        token_input: Tensor | None = None,
    ) -> Tensor:
        """[T, hidden] -> [T, hidden].

        In the last layer, `rows` may name the only tokens whose result is wanted.
        """
        spec, linears = self.spec, self.linears
        entered = self._enter(k, x, "attention", linears["qkv"])
        qkv = linears["qkv"](k, entered)
        if isinstance(mixer, Recurrence):
            attended = mixer(k, spec, qkv, linears["gates"](k, entered), self.plain)
        else:
            attended = mixer(k, spec, qkv, self.plain).flatten(1)
        if spec.output_gate:
            attended = attended * linears["output_gate"](k, entered).sigmoid()
        if rows is not None:
            x, attended = x[rows], attended[rows]
        x = self._leave(k, x, attended, "attention", linears["output"], tp_group)

        if spec.experts:
            y = self._with_experts(k, x, tp_group)
            x = x + (y if spec.residual_scale == 1 else y * spec.residual_scale)
        else:
            inner = self._activate(k, self._enter(k, x, "mlp", linears["gate_up"]))
            x = self._leave(k, x, inner, "mlp", linears["down"], tp_group)
        if token_input is not None:
            gate = linears["input_gate"].gelu(k, x, gated=False, tanh=True)
            x = x + self._norm(k, linears["input_out"](k, gate * token_input), "input")
        return x * self.plain["scale"] if spec.scaled else x

    def _enter(self, k: Kernels, x: Tensor, part: str, into: Linear) -> Tensor | Fp8:
        spec, norm = self.spec, self.plain.get(f"{part}_norm")
        if norm is None or spec.post_norm:
            return x
        if spec.norm == "rms":
            return into.rms_norm(k, x, norm, spec.eps)
        return k.layer_norm(x, None, norm, self.plain.get(f"{part}_norm_bias"), spec.eps)

    def _leave(
        self,
        k: Kernels,
        x: Tensor,
        y: Tensor | Fp8,
        part: str,
        through: Linear,
        tp_group: TensorParallelGroup | None,
    ) -> Tensor:
        spec = self.spec
        if spec.post_norm:
            norm = self.plain[f"{part}_norm"], self.plain.get(f"{part}_norm_bias")
            return k.layer_norm(through(k, y), x, *norm, spec.eps)
        if spec.output_norms:
            result = _summed(through.partial_sum(k, y, tp_group), tp_group)
            return x + self._norm(k, result, f"{part}_output")
        return through.add_to(k, x, y, spec.residual_scale, tp_group)

    def _activate(self, k: Kernels, x: Tensor | Fp8) -> Tensor | Fp8:
        spec, gate_up = self.spec, self.linears["gate_up"]
        if spec.activation == "silu":
            return gate_up.gated(k, x)
        return gate_up.gelu(k, x, spec.gated, spec.activation == "gelu_tanh")

    def _with_experts(self, k: Kernels, x: Tensor, tp_group: TensorParallelGroup | None) -> Tensor:
        """What the MLP adds to x."""
        e, linears, normed = self.spec.experts, self.linears, self._norm(k, x, "mlp")
        assert e
        weights = experts.weights_in(self.plain)
        if e.dense:
            dense = linears["down"].partial_sum(k, self._activate(k, normed), tp_group)
        if e.dense != "beside":
            y = k.experts(normed, linears["router"](k, normed), weights, e.routing)
            return _summed(
                y + dense * linears["shared_gate"](k, normed).sigmoid() if e.dense else y, tp_group
            )
        scores = linears["router"](k, self._norm(k, x, "router"))
        y = k.experts(self._norm(k, x, "experts"), scores, weights, e.routing)
        y = self._norm(k, _summed(y, tp_group), "experts_output")
        return self._norm(
            k, y + self._norm(k, _summed(dense, tp_group), "dense_output"), "mlp_output"
        )

    def _norm(self, k: Kernels, x: Tensor, name: str) -> Tensor:
        return k.rms_norm(x, self.plain[f"{name}_norm"], self.spec.eps)

    @classmethod
    def load(
        cls,
        spec: LayerSpec,
        read: WeightSource,
        k: Kernels,
        shard: Shard,
        format: Format | None = None,
    ) -> Self:
        """`read` takes names within the layer."""
        plain = {name: x.load(read, k, shard) for name, x in contents.vectors(spec).items()}
        linears = {
            name: Linear.load(x, read, k, shard, format)
            for name, x in contents.linears(spec).items()
        }
        if spec.experts:
            plain |= experts.load(spec.experts, spec.hidden, read, k, shard, format)
        return cls(spec.for_shard(shard), linears, plain)

    @classmethod
    def from_tensors(cls, spec: LayerSpec, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`. There may be others among them."""
        specs = contents.linears(spec).items()
        return cls(
            spec, {name: Linear.from_tensors(name, x.rows, tensors) for name, x in specs}, tensors
        )

    def tensors(self) -> dict[str, Tensor]:
        """With these as its inputs, one compiled graph serves every layer of its kind."""
        found = dict(self.plain)
        for name, linear in self.linears.items():
            found |= linear.tensors(name)
        return found

    @property
    def has_fp8(self) -> bool:
        return any(isinstance(linear, Fp8Linear) for linear in self.linears.values())

    def with_deltas(self, deltas: Mapping[str, Delta]) -> Self:
        linears = {name: replace(x, delta=deltas.get(name)) for name, x in self.linears.items()}
        return replace(self, linears=linears)

    def with_fp8(self, k: Kernels, *names: str) -> Self:
        return replace(
            self, linears={**self.linears, **{x: self.linears[x].to_fp8(k) for x in names}}
        )


def _summed(part: Tensor, tp_group: TensorParallelGroup | None) -> Tensor:
    if tp_group:
        tp_group.all_reduce(part)
    return part
