"""A matrix of 8-bit or 4-bit numbers with scales. Every published format becomes this. Internal."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor

Format = Literal["int8", "int4", "fp8", "fp4", "int8_rotated"]  # the floats are E4M3 and E2M1
FORMATS: tuple[Format, ...] = get_args(Format)
GROUP = 32  # a group's width is a multiple of this, or of 16 for floats, unless it is a whole row
MOST_ROTATED_NORM = 181  # of the codes in half a group, so that a CPU can sum them in 16 bits

_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class WeightKind(NamedTuple):
    """What the kernels are specialised for."""

    format: Format
    group: int  # 0 for a whole row
    scale_dtype: torch.dtype = torch.bfloat16
    row_scales: bool = False


@dataclass(frozen=True, eq=False)
class Quantised:
    """[..., out, in]. Each row is cut into equal groups, and a value is

    (its code's number - its group's zero) * its group's scale * its row's scale

    With `int8_rotated`, each group of those is `rotated` once more. Only the C++ multiplies that.
    """

    format: Format
    codes: Tensor  # uint8. Four-bit codes lie two to a byte, the first in the low bits
    scales: Tensor  # [..., out, groups]
    zeros: Tensor | None = None  # uint8, like `scales`. int4 has them, and its codes are 0 to 15
    row_scales: Tensor | None = None  # float32 [..., out, 1]. Only NVFP4 has them

    @property
    def per_byte(self) -> int:
        return 2 if self.format.endswith("4") else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.per_byte

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def kind(self) -> WeightKind:
        group = self.group if self.scales.shape[-1] > 1 else 0
        return WeightKind(self.format, group, self.scales.dtype, self.row_scales is not None)

    @property
    def takes_kernels(self) -> bool:
        step = GROUP if self.format.startswith("int") else GROUP // 2
        return self.kind.group % step == 0

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The function may do anything that leaves the last dimension alone."""
        changed = {name: function(x) for name, x in self.tensors().items()}
        return replace(self, **changed)  # type: ignore[arg-type]

    def columns(self, start: int, stop: int, padding: int = 0) -> Self:
        """Those columns, and then zeros. The groups get as narrow as that needs."""
        width, codes = stop - start, self.codes[..., start // self.per_byte : stop // self.per_byte]
        if start % self.per_byte or stop % self.per_byte:
            raise ValueError("four-bit weights cannot be parted at an odd column")
        if self.scales.shape[-1] == 1 and not padding:
            return replace(self, codes=codes)
        whole_row = self.scales.shape[-1] == 1
        group = width + padding if whole_row else math.gcd(self.group, start, width + padding)
        firsts = torch.arange(start, stop + padding, group, device=codes.device)
        own = (firsts // self.group).clamp(max=self.scales.shape[-1] - 1)
        zeros = None if self.zeros is None else self.zeros[..., own]
        nothing = codes.new_zeros(*codes.shape[:-1], padding // self.per_byte)
        codes = torch.cat([codes, nothing if zeros is None else nothing + 17 * zeros[..., -1:]], -1)
        part = replace(self, codes=codes, scales=self.scales[..., own], zeros=zeros)
        if not part.takes_kernels:
            raise ValueError(f"groups of {self.group} weights cannot be parted every {width}")
        return part

    def widened(self) -> Tensor:
        """The values, in float32."""
        codes = unpack_nibbles(self.codes) if self.per_byte == 2 else self.codes
        if self.format == "fp4":
            numbers = torch.tensor(_E2M1, device=codes.device)[codes.int()]
        else:
            types = {"int4": torch.uint8, "fp8": torch.float8_e4m3fn}
            numbers = codes.view(types.get(self.format, torch.int8)).float()
        groups, scales = numbers.unflatten(-1, (self.scales.shape[-1], -1)), self.scales.float()
        if self.format == "int8_rotated":
            groups = rotated(groups)
        if self.zeros is not None:
            groups = groups - self.zeros[..., None]
        if self.row_scales is not None:
            scales = scales * self.row_scales
        return (groups * scales[..., None]).flatten(-2)


Weight = Tensor | Quantised


def widened(weight: Weight) -> Tensor:
    return weight.widened() if isinstance(weight, Quantised) else weight


def map_rows(weight: Weight, function: Callable[[Tensor], Tensor]) -> Weight:
    return weight.map(function) if isinstance(weight, Quantised) else function(weight)


def kind_of(weight: Weight) -> WeightKind | None:
    return weight.kind if isinstance(weight, Quantised) else None


def join_rows(weights: Sequence[Weight]) -> Weight:
    """They must be of one kind."""
    if len(weights) == 1:
        return weights[0]
    if not isinstance(first := weights[0], Quantised):
        return torch.cat([widened(x) for x in weights])
    joined = {name: torch.cat([getattr(x, name) for x in weights]) for name in first.tensors()}
    return replace(first, **joined)  # type: ignore[arg-type]


def as_tensors(name: str, weight: Weight) -> dict[str, Tensor]:
    """A compiled graph takes plain tensors, so the name of the codes tells their format."""
    if not isinstance(weight, Quantised):
        return {name: weight}
    tensors = weight.tensors()
    tensors[weight.format] = tensors.pop("codes")
    return {f"{name}_{key}": x for key, x in tensors.items()}


def from_tensors(name: str, tensors: Mapping[str, Tensor]) -> Weight:
    """The reverse of `as_tensors`. There may be others among them."""
    if name in tensors:
        return tensors[name]
    format = next(x for x in FORMATS if f"{name}_{x}" in tensors)
    others = (tensors.get(f"{name}_{key}") for key in ("zeros", "row_scales"))
    return Quantised(format, tensors[f"{name}_{format}"], tensors[f"{name}_scales"], *others)


def rotated(groups: Tensor) -> Tensor:
    """[..., GROUP] times Sylvester's Hadamard matrix. Doing it twice multiplies by GROUP."""
    two = groups.new_tensor([[1, 1], [1, -1]])
    return groups @ functools.reduce(torch.kron, [two] * int(math.log2(GROUP)))


def unpack_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4
