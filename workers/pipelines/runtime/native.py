"""Hands a program to the C++ runtime."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from volery.kernels.cpu.build import load_library
from volery.workers.devices import Streams, on_free_cores
from volery.workers.pipelines.runtime.eager import Replay
from volery.workers.pipelines.runtime.program import GraphCall, Program, Register, Span

SOURCE = Path(__file__).parent / "csrc" / "runtime.cpp"

CompiledGraph = Any  # csrc/runtime.cpp's Graph


@functools.cache
def native_classes() -> Any:
    """Raises BuildError if the C++ can be neither found in the cache nor built."""
    load_library(SOURCE)
    return torch.classes.volery_runtime


class NativeRuntime:
    """See `Runtime` in eager.py."""

    def __init__(self, program: Program, graphs: Mapping[str, CompiledGraph]) -> None:
        self._on_gpu = program.device.type == "cuda"
        self._nodes = list(dict.fromkeys(step.node for step in program.instructions))
        device = torch.empty(0, device=program.device).device  # with its index
        self._native = native_classes().Runtime(program.num_registers, len(self._nodes), device)
        for step in program.instructions:
            node = self._nodes.index(step.node)
            if isinstance(step, GraphCall):
                registers = _numbers(step.inputs), _numbers(step.outputs)
                self._native.add_call(node, graphs[step.graph.name], *registers)
            else:
                test = _numbers([step.condition, step.turns])
                self._native.add_loop_test(node, *test, step.body, step.after)
        self._replays: Sequence[Replay] = ()
        self._stream_of = [program.streams.get(node, 0) for node in self._nodes]
        self.start(program.constants)

    def start(self, inputs: Mapping[Register, Tensor]) -> None:
        self._native.start(*_columns(inputs))

    @on_free_cores()
    def advance(self, seconds: float) -> bool:
        stream = torch.cuda.current_stream().cuda_stream if self._on_gpu else 0
        return self._native.advance(float(seconds), stream)

    def read(self, register: Register) -> Tensor:
        return self._native.read(register.number)

    def stopwatch(self) -> Callable[[], dict[str, float]]:
        stopwatch = self._native.stopwatch()
        return lambda: dict(zip(self._nodes, stopwatch.seconds(), strict=True))

    def run_span(self, span: Span, inputs: Mapping[Register, Tensor]) -> None:
        self._native.run_span(span.first, span.end, *_columns(inputs))

    def use_streams(self, streams: Streams | None) -> None:
        queues = streams.queues[1:] if streams else []
        ids, handles = [x.stream_id for x in queues], [x.cuda_stream for x in queues]
        self._native.use_streams(self._stream_of if streams else [], ids, handles)

    def use_replays(self, replays: Sequence[Replay]) -> None:
        self._native.clear_replays()
        self._replays = list(replays)  # C++ has only the addresses of their graphs
        for span, resident, inputs, outputs, cuda_graph in replays:
            self._native.add_replay(
                *(span.first, span.end),
                *(*_columns(resident), *_columns(inputs), *_columns(outputs)),
                *(cuda_graph.launch, cuda_graph.graph),
            )


def _numbers(registers: Iterable[Register]) -> list[int]:
    return [register.number for register in registers]


def _columns(values: Mapping[Register, Tensor]) -> tuple[list[int], list[Tensor]]:
    return _numbers(values), list(values.values())
