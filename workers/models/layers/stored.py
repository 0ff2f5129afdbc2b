"""Where a layer's tensors are in a checkpoint, and which of their rows a rank holds."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.quantised import Quantised, Weight, map_rows, widened
from volery.kernels.reference import Kernels
from volery.protos.api.errors import SetupError
from volery.workers.distributed.shards import Shard

Shape = tuple[int, ...]
Cut = Callable[[int], slice]  # gives a rank's part of a length
WeightSource = Callable[[str, Shape], Weight]  # gives the named tensor, which must have that shape


class Part(NamedTuple):
    """One section of a stored tensor's rows, in which the `sections` come `repeats` times."""

    name: str
    sections: tuple[int, ...]
    section: int = 0
    repeats: int = 1
    head_rows: int = 1  # which no two ranks divide between them

    @property
    def rows(self) -> int:
        return self.sections[self.section] * self.repeats

    @property
    def stored_rows(self) -> int:
        return sum(self.sections) * self.repeats

    def read(self, read: WeightSource, suffix: str, columns: Shape, cut: Cut | None) -> Weight:
        stored = read(self.name + suffix, (self.stored_rows, *columns))
        return map_rows(stored, partial(self.own_rows, cut=cut))

    def own_rows(self, stored: Tensor, cut: Cut | None = None) -> Tensor:
        own = stored.unflatten(0, (self.repeats, -1)).split(self.sections, 1)[self.section]
        heads = own.flatten(0, 1).unflatten(0, (-1, self.head_rows))
        return (heads[cut(len(heads))] if cut else heads).flatten(0, 1)


def own_columns(name: str, weight: Weight, own: slice, padding: int = 0) -> Weight:
    """A rank's, and then so many zeros."""
    if not isinstance(weight, Quantised):
        return F.pad(weight[..., own], (0, padding)) if padding else weight[..., own]
    try:
        return weight.columns(own.start, own.stop, padding)
    except ValueError as error:
        raise SetupError(f"{name}: {error}; try a smaller tensor_parallel") from None


def whole(name: str, rows: int, head_rows: int = 1) -> Part:
    return Part(name, (rows,), head_rows=head_rows)


def sections(name: str, *rows: int, head_rows: int = 1) -> tuple[Part, ...]:
    return tuple(Part(name, rows, i, head_rows=head_rows) for i in range(len(rows)))


class LinearSpec(NamedTuple):
    """Stored matrices that take the same input, and become one."""

    parts: tuple[Part, ...]  # stored as NAME.weight, and perhaps NAME.bias
    columns: int
    bias: bool = False
    split: Literal["rows", "columns"] | None = None  # under tensor parallelism
    in_groups: bool = False  # it is an MLP's, whose columns no heads divide
    exact: bool = False  # it is small and sensitive, so it is not quantised at load

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def stored_shapes(self) -> dict[str, Shape]:
        weights = {f"{x.name}.weight": (x.stored_rows, self.columns) for x in self.parts}
        biases = {f"{x.name}.bias": (x.stored_rows,) for x in self.parts if self.bias}
        return {**weights, **biases}


class VectorSpec(NamedTuple):
    """A small tensor, such as a norm's: its parts end to end, as `arrange` leaves them."""

    parts: tuple[Part, ...]
    split: bool = False
    columns: Shape = ()
    arrange: Callable[[Tensor], Tensor] | None = None  # it is given float32
    exact: bool = False  # it stays float32

    def stored_shapes(self) -> dict[str, Shape]:
        return {x.name: (x.stored_rows, *self.columns) for x in self.parts}

    def load(self, read: WeightSource, k: Kernels, shard: Shard) -> Tensor:
        own = shard.of if self.split else None
        joined = torch.cat(
            [widened(x.read(read, "", self.columns, own)).float() for x in self.parts]
        )
        arranged = self.arrange(joined) if self.arrange else joined
        return arranged.to(k.device, torch.float32 if self.exact else k.dtype).contiguous()


def norm(name: str, size: int, offset: float = 0) -> VectorSpec:
    """Gemma stores a norm's weights less an `offset` of 1, which 16 bits could not hold added."""
    return VectorSpec((whole(name, size),), arrange=lambda x: x + offset, exact=bool(offset))
