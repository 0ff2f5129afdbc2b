"""Which form a pipeline runs in, and the chores that take it to a faster one.

It starts eager. Children build its graphs meanwhile; these are then loaded and verified, and the
C++ runtime takes over. On a GPU, each form also records its CUDA graphs, and tries its streams.
All but the build is cut into short chores, which the pipeline's own thread does between batches.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from volery.kernels.cpu.build import BuildError
from volery.protos.api.errors import first_line
from volery.protos.pipeline.messages import BuildState
from volery.workers.devices import Recorder, Streams, check_usable
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.plan import Planner
from volery.workers.pipelines.runner import StageRunner
from volery.workers.pipelines.runtime.build import Build
from volery.workers.pipelines.runtime.eager import EagerRuntime
from volery.workers.pipelines.runtime.native import CompiledGraph, NativeRuntime, native_classes
from volery.workers.pipelines.runtime.verify import verify

logger = logging.getLogger(__name__)

Catalogues = Mapping[str, Catalogue]


class Forms:
    def __init__(
        self,
        name: str,
        plan: Planner,
        catalogues: Callable[[], Catalogues],
        records: Sequence[Recorder],
        streams: Streams | None,
    ) -> None:
        """`catalogues` gives the present ones. With no `records`, there are no CUDA graphs."""
        self._name, self._plan, self._catalogues, self._records = name, plan, catalogues, records
        self.streams = streams
        self._streams_given_to: list[StageRunner] = []
        self._graphs = {n: x for stage in plan.stages for n, x in stage.program.graphs().items()}
        self.runners = [StageRunner(stage, EagerRuntime(stage.program)) for stage in plan.stages]
        self.compiled = False
        self.build: Build | None = None
        self.error: BuildError | None = None  # why it stays eager
        self._recorded_for: Catalogues | None = None
        self._chores: Iterator[None] | None = None

    @property
    def state(self) -> BuildState:
        """May be read on any thread."""
        if not (build := self.build):
            return BuildState("failed", problem=str(self.error)) if self.error else BuildState()
        if error := self.error or build.error:
            return BuildState("failed", build.built, build.total, str(error))
        phase = "done" if self.compiled else "verifying" if build.ended else "building"
        return BuildState(phase, build.built, build.total)

    def start_build(self, background: bool) -> None:
        if slow := {x.kernels.name for x in self._plan.networks.values()} - {"c++", "triton"}:
            self._stay_eager(BuildError(f"its kernels are {slow.pop()}"))
            return
        self.build = Build(self._name, self._graphs.values(), self._plan.device, background)
        self.build.start()
        if not background:
            self.build.wait()
        if self.build.ended:
            for _ in self._take_over(self.build):
                pass

    def stop_build(self) -> None:
        if self.build and not self.build.ended:
            self.build.cancel()

    def has_chore(self) -> bool:
        if not self._chores:
            if self._records and self._recorded_for is not self._catalogues():
                self._chores = self._capture(self._records)
            elif self.streams and self._streams_given_to is not self.runners:
                self._chores = self._try_streams()
            elif self.build and self.build.ended and not (self.compiled or self.error):
                self._chores = self._take_over(self.build)
        return bool(self._chores)

    def do_chore(self) -> None:
        """No batch of this pipeline may be under way."""
        if self._chores and next(self._chores, True):
            self._chores = None

    def finish_chores(self) -> None:
        while self.has_chore():
            self.do_chore()

    def _capture(self, records: Sequence[Recorder]) -> Iterator[None]:
        self._recorded_for = catalogues = self._catalogues()
        try:
            for runner in self.runners:
                yield from runner.record(records, catalogues)
        except Exception as error:
            check_usable(self._plan.device)
            logger.error(
                "FALLING BACK to no CUDA graphs for pipeline %s, which is slower: %s",
                *(self._name, first_line(error)),
            )
            self._records, self._recorded_for = (), None
            for runner in self.runners:
                runner.use([])

    def _try_streams(self) -> Iterator[None]:
        self._streams_given_to = self.runners
        try:
            for runner in self.runners:
                runner.use_streams(self.streams, self._catalogues())
                yield
        except Exception as error:
            check_usable(self._plan.device)
            logger.error(
                "FALLING BACK to one stream for pipeline %s, which is slower: %s",
                *(self._name, first_line(error)),
            )
            self.streams = None
            for runner in self.runners:
                runner.use_streams(None, self._catalogues())

    def _take_over(self, build: Build) -> Iterator[None]:
        """The compiled form has its CUDA graphs before it replaces an eager one that has them."""
        if build.error:
            self._stay_eager(build.error)
            return
        try:
            graphs: dict[str, CompiledGraph] = {}
            for name, graph in self._graphs.items():
                if not (package := build.cache.find(graph)):
                    raise BuildError(f"{name} has gone from the cache")
                graphs[name] = native_classes().Graph(str(package))
                yield
            runners = []
            for runner in self.runners:
                if not (stage := runner.stage).tensor_nodes:
                    runners.append(runner)
                    continue
                inputs = stage.feed(stage.samples(self._catalogues()))
                yield from verify(stage.program, inputs, graphs)
                runners.append(StageRunner(stage, NativeRuntime(stage.program, graphs)))
                yield
                if self._records and self._recorded_for is not None:
                    yield from runners[-1].record(self._records, self._recorded_for)
        except Exception as error:
            check_usable(self._plan.device)
            self._stay_eager(BuildError(f"{first_line(error)} (in {build.cache.folder})"))
        else:
            self.runners, self.compiled = runners, True
            logger.info("pipeline %s now runs compiled", self._name)

    def _stay_eager(self, error: BuildError) -> None:
        self.error = error
        logger.warning(
            "FALLING BACK to the eager form of pipeline %s, which is slower: %s", self._name, error
        )
