"""Takes batches through one stage's program, in one runtime, with its CUDA graphs."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from volery.workers.devices import DeviceEvent, Recorder, Streams, download, relative_error
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Stage
from volery.workers.pipelines.runtime.capture import SpanRecorder
from volery.workers.pipelines.runtime.eager import Replay, Runtime
from volery.workers.pipelines.runtime.program import Register

_TOLERANCE = 0.02


class Queued(NamedTuple):
    """A run that is all in the device's queue. The runtime is free for the next."""

    done: DeviceEvent
    results: dict[Register, Tensor]  # on the host, once `done` is reached
    node_seconds: Callable[[], dict[str, float]]


class StageRunner:
    def __init__(self, stage: Stage, runtime: Runtime) -> None:
        self.stage = stage
        self._runtime = runtime
        self.replays: list[Replay] = []

    def start(self, jobs: list[Job]) -> None:
        self._start(self.stage.feed(jobs, padded=bool(self.replays)))

    def _start(self, inputs: dict[Register, Tensor]) -> None:
        self._inputs = inputs  # their memory must not be reused while another stream reads it
        self._runtime.start(inputs)

    def advance(self, jobs: list[Job], seconds: float) -> Queued | None:
        """None if the time has run out first."""
        if not self._runtime.advance(seconds):
            return None
        wanted = {r: n for node in self.stage.tensor_nodes for r, n in node.results(jobs).items()}
        results = {r: download(self._runtime.read(r)[:rows]) for r, rows in wanted.items()}
        return Queued(DeviceEvent(self.stage.program.device), results, self._runtime.stopwatch())

    def collect(self, jobs: list[Job], run: Queued) -> None:
        run.done.wait()
        end = time.perf_counter()
        for node in self.stage.tensor_nodes:
            node.collect(jobs, run.results)
        seconds = run.node_seconds()
        ends = {}  # the device tells only how long each took, so they are taken to have run in turn
        for node in reversed(self.stage.tensor_nodes):
            ends[node.name], end = end, end - seconds.get(node.name, 0)
        for job in jobs:
            job.ends |= ends
            job.tokens += sum(node.tokens(job) for node in self.stage.tensor_nodes)
            for name, own in seconds.items():
                job.seconds[name] += own

    def record(
        self, records: Sequence[Recorder], catalogues: Mapping[str, Catalogue]
    ) -> Iterator[None]:
        """Capture the graphs that it lacks for these catalogues, and yield after each.

        There is a recorder for each stream. No run may be under way when it goes on. Raises if a
        capture or its check fails.
        """
        program, resident = self.stage.program, self.stage.resident(catalogues)
        sound = [x for x in self.replays if all(resident[r] is y for r, y in x.resident.items())]
        kept = {replay.span.first for replay in sound}
        self.use(sound)
        recorders, replays = [SpanRecorder(program, self._runtime, x) for x in records], list(sound)
        nodes = {node.name: node for node in self.stage.tensor_nodes}
        for span in (span for span in program.spans if span.first not in kept):
            node = nodes[program.instructions[span.first].node]
            recorder = recorders[program.streams.get(node.name, 0) % len(recorders)]
            for sizes in span.shapes:
                replays.append(recorder.record(span, sizes | node.sizes(catalogues), resident))
                yield
        if len(replays) > len(sound):
            jobs = self.stage.samples(catalogues)
            replayed, plain = self._numbers(jobs, replays), self._numbers(jobs, [])
            if max(map(relative_error, replayed, plain)) > _TOLERANCE:
                raise RuntimeError("a replay gave another result")
            self.use(replays)

    def use_streams(self, streams: Streams | None, catalogues: Mapping[str, Catalogue]) -> None:
        """No run may be under way. Raises if they change a result; then give it none."""
        self._runtime.use_streams(None)
        if streams and self.stage.program.streams:
            jobs = self.stage.samples(catalogues)
            in_turn = self._numbers(jobs, self.replays)
            self._runtime.use_streams(streams)
            if max(map(relative_error, self._numbers(jobs, self.replays), in_turn)) > _TOLERANCE:
                raise RuntimeError("side by side, its nodes gave another result")

    def use(self, replays: list[Replay]) -> None:
        self._runtime.use_replays(replays)
        self.replays = replays

    def _numbers(self, jobs: list[Job], replays: list[Replay]) -> list[Tensor]:
        self._runtime.use_replays(replays)
        self._start(self.stage.feed(jobs, padded=True))
        run = self.advance(jobs, math.inf)
        assert run
        run.done.wait()
        return list(filter(torch.is_floating_point, run.results.values()))
