"""Hands a program to the C++ runtime, and records its repeated calls as CUDA graphs."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from volery.kernels.build import load_library
from volery.workers.pipelines.runtime.program import Call, Program, Register, Repeated

CompiledGraph = Any  # csrc/runtime.cpp's Graph


@functools.cache
def native_classes() -> Any:
    """Raises BuildError if the C++ can be neither found in the cache nor built."""
    load_library(Path(__file__).parent / "csrc" / "runtime.cpp")
    return torch.classes.volery_runtime


class Recording(NamedTuple):
    launch: int  # the address of an `int launch(void* graph, void* stream)`
    graph: int
    outputs: list[Tensor]  # what each launch overwrites
    owner: object  # keeps the graph alive


# Records what a function does on the device, once for each call.
Recorder = Callable[[Callable[[], list[Tensor]]], Recording]


def cuda_recorder() -> Recorder:
    """Its graphs share one pool of memory, as they never run at the same time."""
    pool = torch.cuda.graph_pool_handle()
    launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGraphLaunch, ctypes.c_void_p).value or 0

    def record(run: Callable[[], list[Tensor]]) -> Recording:
        run()  # kernels load at their first launch, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            outputs = run()
        return Recording(launch, graph.raw_cuda_graph_exec(), outputs, graph)

    return record


class NativeRuntime:
    """See `Runtime` in eager.py."""

    def __init__(
        self, program: Program, graphs: Mapping[str, CompiledGraph], record: Recorder | None
    ) -> None:
        self._program = program
        self._on_gpu = program.device.type == "cuda"
        self._nodes = list(dict.fromkeys(step.node for step in program.instructions))
        device = torch.empty(0, device=program.device).device  # with its index
        self._native = native_classes().Runtime(program.num_registers, len(self._nodes), device)
        for step in program.instructions:
            node = self._nodes.index(step.node)
            if isinstance(step, Call):
                registers = _numbers(step.inputs), _numbers(step.outputs)
                self._native.add_call(node, graphs[step.graph.name], *registers)
            else:
                self._native.add_jump(node, step.target, _numbers(filter(None, [step.condition])))
        self.start(program.constants)
        self._recordings = [self._record(span, record) for span in program.repeated if record]

    def start(self, inputs: Mapping[Register, Tensor]) -> None:
        self._native.start(_numbers(inputs), list(inputs.values()))

    def advance(self, seconds: float) -> bool:
        stream = torch.cuda.current_stream().cuda_stream if self._on_gpu else 0
        return self._native.advance(float(seconds), stream)

    def read(self, register: Register) -> Tensor:
        return self._native.read(register.number)

    def node_seconds(self) -> dict[str, float]:
        return dict(zip(self._nodes, self._native.seconds(), strict=True))

    def _record(self, span: Repeated, record: Recorder) -> list[Recording]:
        inputs, outputs = self._program.interface(span)

        def run(buffers: list[Tensor]) -> list[Tensor]:
            self._native.run_calls(span.first, span.end, _numbers(inputs), buffers)
            return list(map(self.read, outputs))

        recordings = []
        for sizes in span.shapes:
            buffers = [register.layout.zeros(self._program.device, sizes) for register in inputs]
            recordings.append(made := record(functools.partial(run, buffers)))
            self._native.add_recording(
                *(span.first, span.end, _numbers(inputs), buffers),
                *(_numbers(outputs), made.outputs, made.launch, made.graph),
            )
        return recordings


def _numbers(registers: Iterable[Register]) -> list[int]:
    return [register.number for register in registers]
