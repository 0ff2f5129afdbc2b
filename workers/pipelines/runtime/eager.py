"""Runs a program in Python: a pipeline's first form, and the C++ runtime's oracle."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from volery.workers.devices import CudaGraph, DeviceEvent, Streams, on_free_cores
from volery.workers.pipelines.runtime.program import (
    Graph,
    GraphCall,
    LoopTest,
    Program,
    Register,
    Span,
)

_CALLS_AHEAD = 4  # how far the host may run ahead of a GPU in a run that has to pause in time


class Replay(NamedTuple):
    """A CUDA graph that stands for a span's calls, for one shape of their inputs.

    Inputs are copied into its buffers, unless they are there already. The `resident` ones are too
    large for that: it is used only while their registers hold the very tensors that it recorded.
    """

    span: Span
    resident: dict[Register, Tensor]
    inputs: dict[Register, Tensor]
    outputs: dict[Register, Tensor]
    cuda_graph: CudaGraph


class Runtime(Protocol):
    def start(self, inputs: Mapping[Register, Tensor]) -> None:
        """Begin a run."""

    def advance(self, seconds: float) -> bool:
        """Queue the rest and return True, or pause between two calls when the time is up."""

    def read(self, register: Register) -> Tensor: ...

    def stopwatch(self) -> Callable[[], dict[str, float]]:
        """Gives each node's time in this run, pauses left out, once the device has caught up."""

    def run_span(self, span: Span, inputs: Mapping[Register, Tensor]) -> None:
        """Make a span's calls and nothing else, as a capture requires."""

    def use_replays(self, replays: Sequence[Replay]) -> None:
        """These take the place of any that it had."""

    def use_streams(self, streams: Streams | None) -> None:
        """With none, every call is on the thread's own stream."""


class EagerRuntime:
    def __init__(
        self,
        program: Program,
        invoke: Callable[[Graph, list[Tensor]], Sequence[Tensor]] = lambda graph, x: graph(*x),
    ) -> None:
        self._program = program
        self._invoke = invoke
        self._registers: dict[int, Tensor] = {}
        self.use_replays([])
        self.use_streams(None)
        self.start(program.constants)

    def start(self, inputs: Mapping[Register, Tensor]) -> None:
        self._assign(inputs)
        self._laps: list[tuple[str | None, DeviceEvent]] = []  # whose time each event ends
        self._turns: Counter[str] = Counter()
        self._next = 0

    @torch.inference_mode()
    @on_free_cores()
    def advance(self, seconds: float) -> bool:
        try:
            return self._advance(seconds)
        finally:
            if self._streams:
                self._streams.enter(0)

    def _advance(self, seconds: float) -> bool:
        instructions, device = self._program.instructions, self._program.device
        deadline, calls, stream = time.perf_counter() + seconds, 0, 0
        self._laps.append((None, DeviceEvent(device)))
        while True:
            step = instructions[self._next]
            if self._streams and stream != self._program.streams.get(step.node, 0):
                self._streams.enter(stream := self._program.streams.get(step.node, 0))
                self._laps.append((None, DeviceEvent(device)))
            self._next = self._test(step) if isinstance(step, LoopTest) else self._execute(step)
            ended = self._next == len(instructions)
            if isinstance(step, GraphCall) and seconds < math.inf and not ended:
                calls += 1
                if calls % _CALLS_AHEAD == 0:
                    DeviceEvent(device).wait()
            late = time.perf_counter() > deadline
            if ended or late or instructions[self._next].node != step.node:
                self._laps.append((step.node, DeviceEvent(device)))
            if ended or late:
                return ended

    def read(self, register: Register) -> Tensor:
        return self._registers[register.number]

    def stopwatch(self) -> Callable[[], dict[str, float]]:
        laps = self._laps

        def node_seconds() -> dict[str, float]:
            seconds: dict[str, float] = defaultdict(float)
            for (_, began), (node, ended) in pairwise(laps):
                if node:
                    seconds[node] += ended.seconds_since(began)
            return seconds

        return node_seconds

    def run_span(self, span: Span, inputs: Mapping[Register, Tensor]) -> None:
        self._assign(inputs)
        for call in self._program.calls(span):
            self._call(call)

    def use_replays(self, replays: Sequence[Replay]) -> None:
        self._replays: dict[int, list[Replay]] = defaultdict(list)
        for replay in replays:
            self._replays[replay.span.first].append(replay)

    def use_streams(self, streams: Streams | None) -> None:
        self._streams = streams

    def _test(self, loop: LoopTest) -> int:
        least, most = self.read(loop.turns).tolist()
        taken = self._turns[loop.node]
        if taken < least or (taken < most and self.read(loop.condition)):
            self._turns[loop.node] += 1
            return loop.body
        return loop.after

    def _execute(self, call: GraphCall) -> int:
        """Returns the instruction to go on with."""
        replay = next(filter(self._fits, self._replays.get(self._next, ())), None)
        if not replay:
            self._call(call)
            return self._next + 1
        for register, buffer in replay.inputs.items():
            if (value := self.read(register)).data_ptr() != buffer.data_ptr():
                buffer.copy_(value)
        replay.cuda_graph.replay()
        self._assign(replay.outputs)
        return replay.span.end

    def _fits(self, replay: Replay) -> bool:
        return all(self.read(r).shape == x.shape for r, x in replay.inputs.items()) and all(
            self.read(r) is x for r, x in replay.resident.items()
        )

    def _call(self, call: GraphCall) -> None:
        results = self._invoke(call.graph, [self._registers[r.number] for r in call.inputs])
        self._assign(dict(zip(call.outputs, results, strict=True)))

    def _assign(self, values: Mapping[Register, Tensor]) -> None:
        self._registers.update((register.number, x) for register, x in values.items())
