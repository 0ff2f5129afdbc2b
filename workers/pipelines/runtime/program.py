"""A run of tensor nodes as a straight list of calls on numbered registers.

The nodes write the program once, at load. A call's function is plain tensor-in, tensor-out Python:
the eager runtime calls it, and the C++ runtime calls its AOTInductor build. Weights are registers
like any other, so one graph serves every layer, and every model of the same shape.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Size(NamedTuple):
    """A dimension that differs from run to run. The compiler tunes for `typical`."""

    name: str
    typical: int
    least: int = 1


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | Size, ...]

    def zeros(self, device: torch.device, sizes: Mapping[Size, int] | None = None) -> Tensor:
        shape = [x if isinstance(x, int) else (sizes or {}).get(x, x.typical) for x in self.shape]
        return torch.zeros(shape, dtype=self.dtype, device=device)


class Register(NamedTuple):
    number: int
    layout: Layout

    def seen_as(self, *shape: int | Size) -> "Register":
        """The same register, for a graph that has other names for its sizes."""
        return Register(self.number, Layout(self.layout.dtype, shape))


@dataclass(frozen=True)
class Graph:
    """A function with its settings bound, for inputs of given layouts. It returns a tuple."""

    function: "partial[Any]"
    inputs: dict[str, Layout]

    @cached_property
    def name(self) -> str:
        """Equal for two graphs that compile to the same code."""
        described = repr((self.function.args, self.function.keywords, self.inputs))
        return (
            f"{self.function.func.__name__}-{hashlib.sha256(described.encode()).hexdigest()[:12]}"
        )

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return self.function(**dict(zip(self.inputs, tensors, strict=True)))


class Call(NamedTuple):
    node: str
    graph: Graph
    inputs: list[Register]
    outputs: list[Register]


class Jump(NamedTuple):
    node: str
    target: int
    condition: Register | None  # one boolean; None jumps always


class Repeated(NamedTuple):
    """Calls that run again and again with one of a few shapes: a GPU replays them as a graph."""

    first: int
    end: int
    shapes: list[dict[Size, int]]


@dataclass
class Program:
    device: torch.device
    instructions: list[Call | Jump] = field(default_factory=list)
    constants: dict[Register, Tensor] = field(default_factory=dict)
    repeated: list[Repeated] = field(default_factory=list)
    num_registers: int = 0

    def register(self, dtype: torch.dtype, *shape: int | Size) -> Register:
        self.num_registers += 1
        return Register(self.num_registers - 1, Layout(dtype, shape))

    def constant(self, tensor: Tensor, free: Mapping[int, Size] | None = None) -> Register:
        """Sizes named in `free` stay out of the graph, so other pipelines can use its build."""
        shape = [(free or {}).get(axis, size) for axis, size in enumerate(tensor.shape)]
        register = self.register(tensor.dtype, *shape)
        self.constants[register] = tensor.to(self.device)
        return register

    def call(
        self, node: str, function: "partial[Any]", outputs: list[Register], **inputs: Register
    ) -> None:
        graph = Graph(function, {name: register.layout for name, register in inputs.items()})
        self.instructions.append(Call(node, graph, list(inputs.values()), outputs))

    def jump(self, node: str, target: int, condition: Register | None = None) -> None:
        self.instructions.append(Jump(node, target, condition))

    @contextmanager
    def skipped_at_first(self, node: str) -> Iterator[int]:
        """Jumps over the calls made inside the block, and yields where a loop can enter them."""
        self.jump(node, -1)
        yield (entry := len(self.instructions))
        self.instructions[entry - 1] = Jump(node, len(self.instructions), None)

    def graphs(self) -> dict[str, Graph]:
        return {x.graph.name: x.graph for x in self.instructions if isinstance(x, Call)}

    def interface(self, span: Repeated) -> tuple[list[Register], list[Register]]:
        """The registers that a span of calls takes from outside, and those that it writes."""
        taken: dict[Register, None] = {}
        written: dict[Register, None] = {}
        for call in self.instructions[span.first : span.end]:
            assert isinstance(call, Call)
            taken |= {r: None for r in call.inputs if r not in written and r not in self.constants}
            written |= dict.fromkeys(call.outputs)
        return list(taken), list(written)
