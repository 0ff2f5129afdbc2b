"""A loaded pipeline: it takes packed batches of requests through its stages."""

import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from os import PathLike, fspath
from typing import Any

from volery.common.pipelines.files import read_pipelines
from volery.protos.api.errors import GenerationFailed, InvalidRequest, SetupError
from volery.protos.pipeline import schema
from volery.protos.pipeline.inputs import check_inputs
from volery.protos.pipeline.messages import PipelineResult, PipelineState
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.devices import Recorder, Streams, cuda_recorder, device_memory
from volery.workers.models.cache import ModelCache
from volery.workers.options import EngineOptions
from volery.workers.pipelines.catalogues.catalogue import Catalogue, CatalogueReader
from volery.workers.pipelines.forms import Forms
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.nearest import NearestNode
from volery.workers.pipelines.nodes.scoring import EmbedNode
from volery.workers.pipelines.plan import Planner

logger = logging.getLogger(__name__)

_SHORT_GPU_RUN = 32_768  # in tokens of prefill: about a second of an 8B model


class Progress(Enum):
    """Why a batch has stopped short of its end."""

    PAUSED = auto()  # its time has run out
    QUEUED = auto()  # the device has all of its work, so another batch may begin


class Pipeline:
    """A pipeline file with its models, catalogues and buffers. Use it from one thread.

    Make one with `Pipeline.load`. `run` is public; the constructor and all else are internal.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        model_cache: ModelCache,
        emulate_fp8: bool = False,
        record: Recorder | None = None,
        streams: Streams | None = None,
    ) -> None:
        """It starts in the eager form. On a GPU, `record` and `streams` are by default CUDA's."""
        self.spec = spec
        self.stamp = 0  # of its deployment
        self.plan = plan = Planner(spec, model_cache, emulate_fp8)
        self.device, options = plan.device, model_cache.options
        on_gpu = self.device.type == "cuda"
        self._overlap = on_gpu if options.overlap is None else options.overlap
        self.short_run = _SHORT_GPU_RUN if on_gpu else 0
        nodes = [node for stage in plan.stages for node in stage.tensor_nodes]
        self.buffer_bytes = sum(node.buffer_bytes for node in nodes)
        self.scratch_bytes = max((node.scratch_bytes for node in nodes), default=0)
        room = self._spare_memory()
        num_streams = max((x for y in plan.stages for x in y.program.streams.values()), default=0)
        side_by_side = plan.scratch_side_by_side
        if on_gpu and num_streams and room + self.scratch_bytes >= 2 * side_by_side:
            room, self.scratch_bytes = room + self.scratch_bytes - side_by_side, side_by_side
            streams = Streams(num_streams)
        records = [record] if record else []
        if on_gpu and options.cuda_graphs and plan.can_be_captured:
            if room >= self.scratch_bytes:
                records = records or [cuda_recorder() for _ in (streams.queues if streams else [0])]
            else:
                logger.warning(
                    "FALLING BACK to no CUDA graphs for pipeline %s, as they need %.1f GB more",
                    *(spec.name, (self.scratch_bytes - room) / 1e9),
                )
        self.graph_bytes = self.scratch_bytes if records else 0  # the pools of its CUDA graphs
        this = weakref.proxy(self)  # so that a pipeline that is replaced frees its memory at once
        self.forms = Forms(spec.name, plan, lambda: this.catalogues, records, streams)
        self.readers = {
            x: CatalogueReader(spec, x, y, self.device) for x, y in plan.indexers.items()
        }
        self.catalogues: Mapping[str, Catalogue] = {}
        for name, reader in self.readers.items():
            self.swap(name, self.checked(name, reader.read()))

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
        model_cache = ModelCache(
            None if model is None else fspath(model), options or EngineOptions()
        )
        pipeline = cls(spec, model_cache)
        if compiled:
            pipeline.forms.start_build(background=False)
        pipeline.forms.finish_chores()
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
        form = "compiled" if self.forms.compiled else "eager"
        return PipelineState(form, self.peak_bytes, catalogues, self.forms.state, self.stamp)

    @property
    def peak_bytes(self) -> int:
        """The most that it can take, beyond the models' weights and the catalogues."""
        return self.buffer_bytes + self.scratch_bytes + self.graph_bytes

    def checked(self, name: str, catalogue: Catalogue) -> Catalogue:
        """Raises SetupError if its vectors cannot be compared with those of an embed node."""
        for key, node in self.spec.nodes.items():
            if isinstance(node, schema.Nearest) and node.catalogue == name:
                search, embed = self.plan.nodes[key], self.plan.nodes.get(node.vector)
                assert isinstance(search, NearestNode)
                width = search.vectors(catalogue).width
                if isinstance(embed, EmbedNode) and embed.width != width:
                    problem = f"{node.vector} has {embed.width} numbers, and {node.field} {width}"
                    raise self.spec.fault(f"nodes.{key}.vector", problem)
        return catalogue

    def swap(self, name: str, catalogue: Catalogue) -> None:
        """Requests that are already prepared keep the version that they have."""
        self.catalogues = {**self.catalogues, name: catalogue}

    def prepare(self, job_id: str, inputs: Mapping[str, Any]) -> Job:
        """Check a request and do the first stage's host work, on any thread."""
        values = check_inputs(inputs, self.spec.inputs, self.spec.types)
        job = Job(job_id, self, values, self.catalogues)
        for stage in self.plan.stages[:1]:
            stage.prepare(job)
        return job

    def first_batch(self, waiting: list[Job]) -> list[Job]:
        """The first job, and those right behind it that can share its run."""
        return self.plan.stages[0].first_batch(waiting) if self.plan.stages else waiting[:1]

    def execute(
        self, jobs: list[Job], seconds_left: Callable[[], float], alone: bool = False
    ) -> Iterator[Progress]:
        """Take a batch to its end. It goes on in the form that it began in.

        To pause in time, the host must keep waiting for a GPU, which slows both. So if pipelines
        have the device `alone`, a short run has no deadline.
        """
        runners = self.forms.runners
        for number, runner in enumerate(runners):
            stage = runner.stage
            jobs = [job for job in jobs if not job.error]
            for job in jobs if number else ():
                try:
                    stage.prepare(job)
                except (InvalidRequest, GenerationFailed) as error:
                    job.error = error
            waiting = jobs if stage.tensor_nodes else []
            while waiting := [job for job in waiting if not job.error]:
                batch = stage.first_batch(waiting)
                del waiting[: len(batch)]
                whole = alone and sum(x.work(batch) for x in stage.tensor_nodes) <= self.short_run
                runner.start(batch)
                while not (run := runner.advance(batch, math.inf if whole else seconds_left())):
                    yield Progress.PAUSED
                if self._overlap and not waiting and number == self.plan.last_tensor_stage:
                    yield Progress.QUEUED
                elif self._overlap and seconds_left() <= 0:  # rather than wait for the device
                    yield Progress.PAUSED
                runner.collect(batch, run)
                if waiting and seconds_left() <= 0:
                    yield Progress.PAUSED

    def result(self, job: Job) -> PipelineResult:
        return PipelineResult(
            {name: job.values[ref] for name, ref in self.spec.outputs.items()},
            timings={name: job.seconds[name] for name in self.spec.nodes},
            catalogues={name: catalogue.version for name, catalogue in job.catalogues.items()},
            tokens=job.tokens,
        )

    def _spare_memory(self) -> int:
        """What a run at its bounds leaves free. Raises SetupError if it does not fit."""
        on_gpu = self.device.type == "cuda"  # where buffers count as taken before their use
        needed = self.scratch_bytes + (0 if on_gpu else self.buffer_bytes)
        if needed > (free := device_memory(self.device).free_bytes):
            raise SetupError(
                f"{self.spec.file}: its bounds need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
                "are free; lower max_items, max_tokens, max_total_tokens, width or max_batch"
            )
        return free - needed
