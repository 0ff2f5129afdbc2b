"""Runs a program in Python. It is the C++ runtime's oracle, and its stand-in with no compiler."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from volery.workers.pipelines.runtime.program import Graph, Jump, Program, Register


class Runtime(Protocol):
    def start(self, inputs: Mapping[Register, Tensor]) -> None:
        """Begin a run."""

    def advance(self, seconds: float) -> bool:
        """Go on to the end and return True, or pause between two calls when the time is up."""

    def read(self, register: Register) -> Tensor: ...

    def node_seconds(self) -> dict[str, float]:
        """The time that each node has taken in this run, pauses left out."""


class EagerRuntime:
    def __init__(
        self,
        program: Program,
        invoke: Callable[[Graph, list[Tensor]], Sequence[Tensor]] = lambda graph, x: graph(*x),
    ) -> None:
        self._program = program
        self._invoke = invoke
        self.start({})

    def start(self, inputs: Mapping[Register, Tensor]) -> None:
        self._registers = {r.number: x for r, x in {**self._program.constants, **inputs}.items()}
        self._seconds: dict[str, float] = defaultdict(float)
        self._next = 0

    @torch.inference_mode()
    def advance(self, seconds: float) -> bool:
        instructions, registers = self._program.instructions, self._registers
        deadline = (before := time.perf_counter()) + seconds
        while self._next < len(instructions):
            step = instructions[self._next]
            self._next += 1
            if not isinstance(step, Jump):
                results = self._invoke(step.graph, [registers[r.number] for r in step.inputs])
                registers.update(zip((r.number for r in step.outputs), results, strict=True))
            elif step.condition is None or registers[step.condition.number]:
                self._next = step.target

            ended = self._next == len(instructions)
            timed = ended or seconds < math.inf or instructions[self._next].node != step.node
            if timed and self._program.device.type == "cuda":  # else only launches would count
                torch.cuda.current_stream().synchronize()
            now = time.perf_counter()
            self._seconds[step.node] += now - before
            if (before := now) > deadline:
                return ended
        return True

    def read(self, register: Register) -> Tensor:
        return self._registers[register.number]

    def node_seconds(self) -> dict[str, float]:
        return dict(self._seconds)
