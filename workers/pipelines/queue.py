"""A worker's waiting pipeline requests. The oldest goes next, with all that can share its run.

With overlap, the next batch is packed and begun while the device still works on the last.
"""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile

from volery.protos.api.errors import GenerationFailed, first_line
from volery.workers.arrivals import Arrivals
from volery.workers.devices import check_usable
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.pipeline import Pipeline, Progress

logger = logging.getLogger(__name__)


@dataclass
class _Batch:
    pipeline: Pipeline
    jobs: list[Job]
    run: Iterator[Progress]
    progress: Progress | None = Progress.PAUSED  # None once it has ended


class PipelineQueue:
    def __init__(self, pipelines: Mapping[str, Pipeline], alone: bool = False) -> None:
        """Another thread may change `pipelines`. `alone` says that no engine needs the device."""
        self.pipelines, self._alone = pipelines, alone
        self._waiting: Arrivals[Job] = Arrivals()
        self._batches: list[_Batch] = []  # at most two
        self._deadline = 0.0
        self._chore_was_last = False

    def __len__(self) -> int:
        return len(self._waiting) + sum(len(batch.jobs) for batch in self._batches)

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do."""
        return bool(self._waiting or self._batches or self._with_chore())

    def add(self, job: Job) -> None:
        self._waiting.add(job, job.precedence)

    def cancel(self, job_id: str) -> None:
        """A run that has begun goes on for the sake of its other requests, if there are any."""
        for job in [x for x in self._waiting if x.id == job_id]:
            self._waiting.remove(job)
        for batch in self._batches:
            for job in batch.jobs:
                if job.id == job_id:  # so that the batch's later runs leave it out
                    job.error = GenerationFailed("it was cancelled")
            batch.jobs = [job for job in batch.jobs if job.id != job_id]
        self._batches = [batch for batch in self._batches if batch.jobs]

    def advance(self, seconds: float) -> list[Job]:
        """Work on one batch for about this long, or do one chore. Returns the jobs that ended.

        Chores and batches take turns. It raises only if the device is of no more use.
        """
        if not self._batches:
            if (pipeline := self._with_chore()) and not (self._chore_was_last and self._waiting):
                self._chore_was_last = True
                pipeline.forms.do_chore()
                return []
            self._chore_was_last = False
            self._begin()
        first = self._batches[0]
        if first.progress is Progress.QUEUED and self._waiting and not self._with_chore():
            self._resume(self._begin(), 0)  # enough for one call, or one CUDA graph
        self._resume(first, seconds)
        return [] if first.progress else self._batches.pop(0).jobs

    def _resume(self, batch: _Batch, seconds: float) -> None:
        self._deadline = time.perf_counter() + seconds
        try:
            batch.progress = next(batch.run, None)
        except Exception as error:  # no state outlives a run, so the worker can go on
            logger.exception("pipeline %s failed", batch.pipeline.spec.name)
            check_usable(batch.pipeline.device)
            batch.progress = None
            for job in batch.jobs:
                job.error = GenerationFailed(f"the pipeline failed: {first_line(error)}")

    def _with_chore(self) -> Pipeline | None:
        return next((x for x in list(self.pipelines.values()) if x.forms.has_chore()), None)

    def _begin(self) -> _Batch:
        pipeline: Pipeline = next(iter(self._waiting)).pipeline
        reach = takewhile(lambda job: job.pipeline is pipeline or not job.ordered, self._waiting)
        alike = (job for job in reach if job.pipeline is pipeline)
        jobs = pipeline.first_batch(list(islice(alike, pipeline.spec.max_batch)))
        for job in jobs:
            self._waiting.remove(job)
        run = pipeline.execute(jobs, lambda: self._deadline - time.perf_counter(), self._alone)
        self._batches.append(_Batch(pipeline, jobs, run))
        return self._batches[-1]
