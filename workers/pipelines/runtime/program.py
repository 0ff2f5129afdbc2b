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

MAX_STREAMS = 4  # beside stream 0


class Size(NamedTuple):
    """A dimension that differs from run to run. The compiler tunes for `typical`.

    It indexes with 64 bits wherever the `most` of its sizes could overflow 32.
    """

    name: str
    typical: int
    least: int = 1
    most: int = 2**26


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | Size, ...]

    def sized(self, sizes: Mapping[Size, int]) -> list[int]:
        return [x if isinstance(x, int) else sizes[x] for x in self.shape]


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


class GraphCall(NamedTuple):
    node: str
    graph: Graph
    inputs: list[Register]
    outputs: list[Register]


class LoopTest(NamedTuple):
    """Stands before a loop's body and after it, and decides on each turn.

    The host knows the least and the most turns. Only between those must it wait for the condition.
    """

    node: str
    condition: Register  # one boolean
    turns: Register  # the least and the most, on the host
    body: int
    after: int


class Span(NamedTuple):
    """Calls that a GPU replays as one graph, when their inputs have one of a few shapes.

    Of what they write, only the last call's outputs and the constants are read afterwards.
    """

    first: int
    end: int
    shapes: list[dict[Size, int]]  # the largest first, so that the rest fit in its memory


@dataclass
class Program:
    device: torch.device
    instructions: list[GraphCall | LoopTest] = field(default_factory=list)
    constants: dict[Register, Tensor] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    num_registers: int = 0
    streams: dict[str, int] = field(default_factory=dict)  # by node; the rest have stream 0

    def assign_streams(self, independent: list[str]) -> None:
        """These nodes read nothing that the program makes, so a GPU may run them side by side.

        A call on stream 0 waits for all the others.
        """
        if len(independent) > 1:
            self.streams = {name: 1 + i % MAX_STREAMS for i, name in enumerate(independent)}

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
        self.instructions.append(GraphCall(node, graph, list(inputs.values()), outputs))

    @contextmanager
    def loop(self, node: str, condition: Register, turns: Register) -> Iterator[None]:
        """The calls made inside the block are its body. A node has one loop at most."""
        body = len(self.instructions) + 1
        self.instructions.append(test := LoopTest(node, condition, turns, body, -1))
        yield
        self.instructions.append(test := test._replace(after=len(self.instructions) + 1))
        self.instructions[body - 1] = test

    def end_span(self, first: int, shapes: list[dict[Size, int]]) -> None:
        """Make a span of the calls from `first` on."""
        self.spans.append(Span(first, len(self.instructions), shapes))

    def graphs(self) -> dict[str, Graph]:
        return {x.graph.name: x.graph for x in self.instructions if isinstance(x, GraphCall)}

    def calls(self, span: Span) -> list[GraphCall]:
        return [x for x in self.instructions[span.first : span.end] if isinstance(x, GraphCall)]

    def interface(self, span: Span) -> tuple[list[Register], list[Register]]:
        """The registers that a span takes from outside, and those that it gives."""
        taken: dict[int, Register] = {}
        inside = {register.number for register in self.constants}
        for call in (calls := self.calls(span)):
            taken |= {r.number: r for r in call.inputs if r.number not in inside}
            inside.update(r.number for r in (*call.inputs, *call.outputs))
        return list(taken.values()), calls[-1].outputs
