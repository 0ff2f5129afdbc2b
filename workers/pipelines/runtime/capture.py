"""Records a program's spans as CUDA graphs, in either runtime."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from volery.workers.devices import Recorder
from volery.workers.pipelines.runtime.eager import Replay, Runtime
from volery.workers.pipelines.runtime.program import Program, Register, Size, Span


class SpanRecorder:
    """A register has one buffer in all the graphs. So what one beam step leaves is where the next
    reads it, and no result lies in the pool that the graphs share."""

    def __init__(self, program: Program, runtime: Runtime, record: Recorder) -> None:
        self._program, self._runtime, self._record = program, runtime, record
        self._buffers: dict[int, Tensor] = {}  # flat, by register

    @torch.inference_mode()
    def record(
        self, span: Span, sizes: Mapping[Size, int], resident: Mapping[Register, Tensor]
    ) -> Replay:
        """The span runs on zeros, and spoils the state of any run that is under way."""
        taken, given = self._program.interface(span)
        kept = {r: resident[r] for r in taken if r in resident}
        inputs = {r: self._buffer(r, r.layout.sized(sizes)).zero_() for r in taken if r not in kept}
        outputs: dict[Register, Tensor] = {}

        def run() -> None:
            self._runtime.run_span(span, kept | inputs)
            for register in given:
                value = self._runtime.read(register)
                outputs[register] = self._buffer(register, value.shape).copy_(value)

        return Replay(span, kept, inputs, outputs, self._record(run))

    def _buffer(self, register: Register, shape: Sequence[int]) -> Tensor:
        """A buffer that is outgrown stays with the graphs that have it."""
        size, buffer = math.prod(shape), self._buffers.get(register.number)
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=register.layout.dtype, device=self._program.device)
            self._buffers[register.number] = buffer
        return buffer[:size].view(shape)
