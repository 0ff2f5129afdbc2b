"""Hands a program to the C++ runtime, and records its repeated calls as CUDA graphs."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from volery.kernels.build import load_library
from volery.workers.devices import Recorder, Recording
from volery.workers.pipelines.runtime.program import Call, Program, Register, Repeated

CompiledGraph = Any  # csrc/runtime.cpp's Graph


@functools.cache
def native_classes() -> Any:
    """Raises BuildError if the C++ can be neither found in the cache nor built."""
    load_library(Path(__file__).parent / "csrc" / "runtime.cpp")
    return torch.classes.volery_runtime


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
        for sizes in reversed(span.shapes):  # the small fit in what the large have freed
            buffers = [register.layout.zeros(self._program.device, sizes) for register in inputs]
            recordings.append(made := record(functools.partial(run, buffers)))
            self._native.add_recording(
                *(span.first, span.end, _numbers(inputs), buffers),
                *(_numbers(outputs), made.outputs, made.launch, made.graph),
            )
        return recordings


def _numbers(registers: Iterable[Register]) -> list[int]:
    return [register.number for register in registers]
