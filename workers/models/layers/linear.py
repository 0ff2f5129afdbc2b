"""A weight matrix in its format. Nothing else knows how one is loaded, split or applied.

T is the number of tokens in a packed batch.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor

from volery.kernels.interface import Fp8, Lora
from volery.kernels.quantised import (
    Format,
    Weight,
    as_tensors,
    from_tensors,
    join_rows,
    kind_of,
    widened,
)
from volery.kernels.reference import Kernels, to_fp8
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.distributed.shards import WHOLE, Shard
from volery.workers.models.layers.quantise import quantise
from volery.workers.models.layers.stored import LinearSpec, WeightSource, own_columns

logger = logging.getLogger(__name__)


class MixedDelta(NamedTuple):
    """What adapters add to a product, where each token has its own."""

    lora: Lora
    slots: Tensor

    def __call__(self, k: Kernels, x: Tensor, width: int, add: Tensor | None) -> Tensor:
        return k.lora(x, self.slots, self.lora, add)


class FixedDelta(NamedTuple):
    """What one adapter adds for all tokens: two more products, which a graph can compile."""

    down: Tensor  # both are packed, with the rank as the second dimension of `up`
    up: Tensor

    def __call__(self, k: Kernels, x: Tensor, width: int, add: Tensor | None) -> Tensor:
        return k.linear(k.linear(x, self.down, self.up.shape[1]), self.up, width, add)


Delta = MixedDelta | FixedDelta


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Weight  # in the kernels' packed form
    width: int  # of its result
    bias: Tensor | None = None
    delta: Delta | None = None

    @staticmethod
    def load(
        spec: LinearSpec,
        read: WeightSource,
        k: Kernels,
        shard: Shard = WHOLE,
        format: Format | None = None,
    ) -> "Linear":
        """With a `format`, a 16-bit matrix is quantised to that."""

        cut = shard.in_groups if spec.in_groups else shard.of

        def parts(kind: str, *columns: int) -> list[Weight]:
            own = cut if spec.split == "rows" else None
            return [part.read(read, f".{kind}", columns, own) for part in spec.parts]

        matrices, name = parts("weight", spec.columns), spec.parts[0].name
        if len(set(map(kind_of, matrices))) > 1:
            logger.warning(
                "%s and the matrices beside it are not quantised alike, so they are widened", name
            )
            matrices = list(map(widened, matrices))
        matrix = join_rows(matrices)
        if spec.split == "columns":
            matrix = own_columns(name, matrix, cut(spec.columns))
        matrix = quantise(matrix, None if spec.exact else format, k)
        bias = (
            widened(join_rows(parts("bias"))).to(k.device, k.dtype, copy=True)
            if spec.bias
            else None
        )
        return Linear(k.pack(matrix), matrix.shape[0], bias)

    @staticmethod
    def from_tensors(name: str, width: int, tensors: Mapping[str, Tensor]) -> "Linear":
        """The reverse of `tensors`."""
        weight, bias = from_tensors(f"{name}_weight", tensors), tensors.get(f"{name}_bias")
        if (scales := tensors.get(f"{name}_scales")) is not None:
            return Fp8Linear(weight, width, bias, scales=scales)
        factors = [
            tensors[key] for x in FixedDelta._fields if (key := f"{name}_lora_{x}") in tensors
        ]
        return Linear(weight, width, bias, FixedDelta(*factors) if factors else None)

    def tensors(self, name: str) -> dict[str, Tensor]:
        """A compiled graph takes its weights as plain tensors."""
        own = {f"{name}_{key}": x for key, x in vars(self).items() if isinstance(x, Tensor)}
        if isinstance(self.delta, FixedDelta):
            own |= {f"{name}_lora_{key}": x for key, x in self.delta._asdict().items()}
        return as_tensors(f"{name}_weight", self.weight) | own

    def to_fp8(self, k: Kernels) -> "Fp8Linear":
        values, scales = to_fp8(
            k.embed(torch.arange(self.width, device=k.device), cast(Tensor, self.weight))
        )
        return Fp8Linear(values, self.width, self.bias, scales=scales)

    def rms_norm(self, k: Kernels, x: Tensor, weight: Tensor, eps: float) -> Tensor | Fp8:
        """The norm before this matrix, whose result is in the form that the matrix takes."""
        return k.rms_norm(x, weight, eps)

    def __call__(self, k: Kernels, x: Tensor | Fp8) -> Tensor:
        """[T, columns] -> [T, width]."""
        return self._product(k, x, self.bias)

    def gated(self, k: Kernels, x: Tensor | Fp8) -> Tensor | Fp8:
        """[T, columns] -> [T, width / 2], for a matrix of gate rows and then up rows."""
        return k.gated_linear(
            cast(Tensor, x), self.weight, self.width // 2, self._with_delta(k, x, self.bias)
        )

    def gelu(self, k: Kernels, x: Tensor | Fp8, gated: bool, tanh: bool) -> Tensor:
        """`gated` with GELU, or else GELU of the whole result."""
        width = self.width // 2 if gated else self.width
        return k.gelu_linear(
            cast(Tensor, x), self.weight, width, self._with_delta(k, x, self.bias), gated, tanh
        )

    def partial_sum(
        self, k: Kernels, x: Tensor | Fp8, tp_group: TensorParallelGroup | None
    ) -> Tensor:
        """A rank's part of self(x), for a matrix that is split by columns."""
        return self._product(k, x, None if tp_group and tp_group.rank else self.bias)

    def add_to(
        self,
        k: Kernels,
        residual: Tensor,
        x: Tensor | Fp8,
        scale: float,
        tp_group: TensorParallelGroup | None,
    ) -> Tensor:
        """residual + scale * self(x), for a matrix that is split by columns.

        Each rank has a part of the sum, so only rank 0 adds the bias and the residual.
        """
        add = self.bias
        if tp_group and tp_group.rank:
            add = None
        elif scale == 1:  # the product's kernel adds the residual
            add = residual if add is None else residual + add
        result = self._product(k, x, add)
        if tp_group:
            tp_group.all_reduce(result)
        return result if scale == 1 else residual + result * scale

    def _product(self, k: Kernels, x: Tensor | Fp8, add: Tensor | None) -> Tensor:
        return k.linear(cast(Tensor, x), self.weight, self.width, self._with_delta(k, x, add))

    def _with_delta(self, k: Kernels, x: Tensor | Fp8, add: Tensor | None) -> Tensor | None:
        """The product's kernel adds it, so it comes before any activation."""
        return self.delta(k, cast(Tensor, x), self.width, add) if self.delta else add


@dataclass(frozen=True, eq=False)
class Fp8Linear(Linear):
    """E4M3, with a scale for each row. The kernel that makes its input also quantises that."""

    scales: Tensor = field(kw_only=True)

    def rms_norm(self, k: Kernels, x: Tensor, weight: Tensor, eps: float) -> Fp8:
        return k.rms_norm_fp8(x, weight, eps)

    def gated(self, k: Kernels, x: Tensor | Fp8) -> Fp8:
        return k.silu_mul_fp8(self(k, x))

    def gelu(self, k: Kernels, x: Tensor | Fp8, gated: bool, tanh: bool) -> Tensor:
        return k.gelu(self(k, x), gated, tanh)

    def _product(self, k: Kernels, x: Tensor | Fp8, add: Tensor | None) -> Tensor:
        quantised = x if isinstance(x, Fp8) else k.to_fp8(x)
        return k.linear_fp8(quantised, Fp8(cast(Tensor, self.weight), self.scales), add)
