"""A worker's waiting pipeline requests. The oldest goes next, with all that can share its run."""

import logging
import time
from collections.abc import Iterator, Mapping
from itertools import islice, takewhile

from volery.protos.errors import GenerationFailed, first_line
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.pipeline import Pipeline

logger = logging.getLogger(__name__)


class PipelineQueue:
    def __init__(self, pipelines: Mapping[str, Pipeline]) -> None:
        self.pipelines = pipelines
        self._waiting: dict[str, Job] = {}  # oldest first
        self._batch: list[Job] = []
        self._run: Iterator[None] = iter(())
        self._deadline = 0.0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._batch)

    def add(self, job: Job) -> None:
        self._waiting[job.id] = job

    def cancel(self, job_id: str) -> None:
        """A run that has begun goes on for the sake of its other requests, if there are any."""
        self._waiting.pop(job_id, None)
        self._batch = [job for job in self._batch if job.id != job_id]

    def advance(self, seconds: float) -> list[Job]:
        """Work on one batch for about this long. Returns its jobs once it has ended."""
        if not self._batch:
            self._begin()
        self._deadline = time.perf_counter() + seconds
        try:
            next(self._run)
            return []
        except StopIteration:
            pass
        except Exception as error:  # no state outlives a run, so the worker can go on
            logger.exception("pipeline %s failed", self._batch[0].pipeline)
            for job in self._batch:
                job.error = GenerationFailed(f"the pipeline failed: {first_line(error)}")
        ended, self._batch = self._batch, []
        return ended

    def _begin(self) -> None:
        pipeline = self.pipelines[next(iter(self._waiting.values())).pipeline]
        name = pipeline.spec.name
        reach = takewhile(
            lambda job: job.pipeline == name or not job.ordered, self._waiting.values()
        )
        alike = (job for job in reach if job.pipeline == name)
        self._batch = pipeline.first_batch(list(islice(alike, pipeline.spec.max_batch)))
        for job in self._batch:
            del self._waiting[job.id]
        self._run = pipeline.execute(self._batch, lambda: self._deadline - time.perf_counter())
