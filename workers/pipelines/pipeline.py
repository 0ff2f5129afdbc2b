"""A loaded pipeline: it takes packed batches of requests through its stages."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from os import PathLike, fspath
from typing import Any

from volery.kernels.build import BuildError
from volery.protos.errors import GenerationFailed, InvalidRequest, SetupError
from volery.protos.pipeline.catalogue import parse_catalogue
from volery.protos.pipeline.inputs import check_inputs
from volery.protos.pipeline.messages import CatalogueFile, PipelineResult, PipelineState
from volery.protos.pipeline.spec import PipelineSpec, read_pipelines
from volery.protos.userfiles import read_bytes
from volery.workers.devices import cuda_recorder
from volery.workers.engine.memory import device_memory
from volery.workers.engine.options import EngineOptions
from volery.workers.pipelines.catalogue import Catalogue
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Stage
from volery.workers.pipelines.nodes.beam import BeamNode
from volery.workers.pipelines.plan import Planner
from volery.workers.pipelines.runtime.artefact import Artefact, Compiled
from volery.workers.pipelines.runtime.eager import EagerRuntime, Runtime
from volery.workers.pipelines.runtime.native import NativeRuntime
from volery.workers.pipelines.runtime.vetting import Comparison
from volery.workers.pipelines.samples import sample_inputs
from volery.workers.pipelines.shelf import ModelShelf

logger = logging.getLogger(__name__)


class Pipeline:
    """A pipeline file with its models, catalogues and buffers. Use it from one thread.

    Make one with `Pipeline.load`. `run` is public; the constructor and all else are internal.
    """

    def __init__(self, spec: PipelineSpec, shelf: ModelShelf, emulate_fp8: bool = False) -> None:
        """It starts in the eager form."""
        self.spec = spec
        self._plan = plan = Planner(spec, shelf, emulate_fp8)
        self.artefact: Artefact | None = None  # set in the compiled form
        self._runtimes: list[Runtime] = [EagerRuntime(stage.program) for stage in plan.stages]
        self.catalogues: Mapping[str, Catalogue] = {}
        for name, declared in spec.catalogues.items():
            path = spec.beside(declared.file)
            self.swap(name, self.read_catalogue(name, CatalogueFile(str(path), read_bytes(path))))

        nodes = [node for stage in plan.stages for node in stage.tensor_nodes]
        self.buffer_bytes = sum(node.buffer_bytes for node in nodes)
        self.scratch_bytes = max((node.scratch_bytes for node in nodes), default=0)
        self._check_memory()

    @classmethod
    def load(
        cls,
        file: str | PathLike[str],
        model: str | PathLike[str] | None = None,
        options: EngineOptions | None = None,
        *,
        compiled: bool = True,
    ) -> "Pipeline":
        """`model` is that of the nodes that name none. Raises SetupError.

        It is compiled unless the cache has it. If that fails it runs eagerly, and says so.
        """
        (spec,) = read_pipelines([file])
        shelf = ModelShelf(None if model is None else fspath(model), options or EngineOptions())
        pipeline = cls(spec, shelf)
        if compiled:
            pipeline.compile_or_warn()
        return pipeline

    def run(self, /, **inputs: Any) -> PipelineResult:
        """Returns the outputs by name. Raises InvalidRequest, or GenerationFailed."""
        job = self.prepare("", inputs)
        for _ in self.execute([job], lambda: math.inf):
            pass
        if job.error:
            raise job.error
        return self.result(job)

    @property
    def state(self) -> PipelineState:
        catalogues = {name: catalogue.state for name, catalogue in self.catalogues.items()}
        return PipelineState("compiled" if self.artefact else "eager", self.peak_bytes, catalogues)

    @property
    def peak_bytes(self) -> int:
        """The most that it can take, beyond the models' weights and the catalogues."""
        return self.buffer_bytes + self.scratch_bytes

    def compile(self) -> Artefact:
        """Change to the compiled form. Raises BuildError, and then stays as it is."""
        stages, decoders, device = (
            self._plan.stages,
            self._plan.decoders.values(),
            self._plan.device,
        )
        if slow := {d.kernels.name for d in decoders} - {"c++", "triton"}:
            raise BuildError(f"its kernels are {slow.pop()}")
        shapes = sorted({repr((d.config.shape(), d.layers[0].qkv.dtype)) for d in decoders})
        fingerprint = hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]
        graphs = {name: x for stage in stages for name, x in stage.program.graphs().items()}
        artefact = Artefact(self.spec.name, graphs, device, fingerprint)
        compiled = artefact.load(self._vet)
        record = cuda_recorder() if device.type == "cuda" else None
        try:
            self._runtimes = [NativeRuntime(stage.program, compiled, record) for stage in stages]
        except RuntimeError as error:
            raise BuildError(f"its CUDA graphs could not be captured: {error}") from error
        self.artefact = artefact
        return artefact

    def compile_or_warn(self) -> None:
        try:
            self.compile()
        except BuildError as error:
            logger.warning(
                "FALLING BACK to the eager form of pipeline %s, which is slower: %s",
                *(self.spec.name, error),
            )

    def read_catalogue(self, name: str, file: CatalogueFile) -> Catalogue:
        """Check and index a version of a catalogue, on any thread. Raises SetupError."""
        rows = parse_catalogue(self.spec.catalogues[name], file.name, file.content)
        beams = [x for x in self._plan.nodes.values() if isinstance(x, BeamNode)]
        return Catalogue(file, rows, {x.name: x.index(rows) for x in beams if x.catalogue == name})

    def swap(self, name: str, catalogue: Catalogue) -> None:
        """Requests that are already prepared keep the version that they have."""
        self.catalogues = {**self.catalogues, name: catalogue}

    def prepare(self, job_id: str, inputs: Mapping[str, Any]) -> Job:
        """Check a request and do the first stage's host work, on any thread."""
        values = check_inputs(inputs, self.spec.inputs, self.spec.types)
        job = Job(job_id, self.spec.name, values, self.catalogues)
        for stage in self._plan.stages[:1]:
            stage.prepare(job)
        return job

    def first_batch(self, waiting: list[Job]) -> list[Job]:
        """The first job, and those right behind it that can share its run."""
        return self._plan.stages[0].first_batch(waiting) if self._plan.stages else waiting[:1]

    def execute(self, jobs: list[Job], seconds_left: Callable[[], float]) -> Iterator[None]:
        """Take a batch to its end. It pauses, by yielding, whenever its time has run out."""
        for number, stage in enumerate(self._plan.stages):
            for job in jobs if number else ():
                try:
                    stage.prepare(job)
                except InvalidRequest as error:
                    job.error = error
            waiting = [job for job in jobs if not job.error]
            while waiting and stage.tensor_nodes:
                batch = stage.first_batch(waiting)
                del waiting[: len(batch)]
                yield from _run_stage(stage, self._runtimes[number], batch, seconds_left)
            jobs = [job for job in jobs if not job.error]

    def result(self, job: Job) -> PipelineResult:
        return PipelineResult(
            {name: job.values[ref] for name, ref in self.spec.outputs.items()},
            timings={name: job.seconds[name] for name in self.spec.nodes},
            catalogues={name: catalogue.version for name, catalogue in job.catalogues.items()},
            tokens=job.tokens,
        )

    def _vet(self, compiled: Compiled) -> None:
        """Run a sample eagerly, and each new graph beside its first call."""
        eager, compare = self._runtimes, Comparison(compiled)
        self._runtimes = [EagerRuntime(stage.program, compare) for stage in self._plan.stages]
        try:
            self.run(**sample_inputs(self.spec, self.catalogues, as_ids=True))
        except (InvalidRequest, GenerationFailed) as error:
            logger.warning(
                "the compiled graphs were not all checked, as a sample failed: %s", error
            )
        finally:
            self._runtimes = eager

    def _check_memory(self) -> None:
        on_gpu = self._plan.device.type == "cuda"  # where buffers count as taken before their use
        needed = self.scratch_bytes if on_gpu else self.peak_bytes
        if needed > (free := device_memory(self._plan.device)[1]):
            raise SetupError(
                f"{self.spec.file}: its bounds need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
                "are free; lower max_items, max_tokens, max_total_tokens, width or max_batch"
            )


def _run_stage(
    stage: Stage, runtime: Runtime, jobs: list[Job], seconds_left: Callable[[], float]
) -> Iterator[None]:
    runtime.start(stage.feed(jobs))
    while not runtime.advance(seconds_left()):
        yield
    for node in stage.tensor_nodes:
        node.collect(jobs, runtime.read)
    for name, seconds in runtime.node_seconds().items():
        for job in jobs:
            job.seconds[name] += seconds
