"""Runs a worker's engine and pipelines on one thread, so that the event loop stays free.

When both have work they take turns: one engine step, then pipelines for as long as that step took,
or for MIN_TURN_S if that is longer. So a pipeline request starts after at most one step, and a long
one pauses between two layers to let tokens flow. It does so with no engine too, which lets it be
cancelled, and tells it from a call that is stuck.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import NamedTuple

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.outputs import Output
from volery.protos.api.request import Request
from volery.protos.wire.frames import Load, Reply, Step, Work
from volery.workers.engine.grammar import Matcher
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.queue import PipelineQueue
from volery.workers.serving.replica import Replica

logger = logging.getLogger(__name__)

MIN_TURN_S = 0.05  # a request within a GPU's latency budget is never paused
_CHORE_POLL_S = 0.25  # other threads end builds and swap catalogues, which makes chores


class Ready(NamedTuple):
    """A request, with its grammar if it has one."""

    request: Request
    matcher: Matcher | None = None


class WorkerLoop:
    """The replica is also loaded on the thread: OpenMP keeps a team for each thread that uses it,
    and stops spin-waiting once the teams outnumber the cores."""

    def __init__(self, load: Callable[[], Replica], report: Callable[[Step], object]) -> None:
        """`report` is called on the loop's thread, after each turn or change of load."""
        self.loaded: Future[Replica] = Future()
        self.ended: Future[None] = Future()  # also if it crashed
        self._inbox: SimpleQueue[Work | Job | list[Ready] | None] = SimpleQueue()
        self._report = report
        self.turn_began = math.inf  # on the monotonic clock; infinite while there is no work
        threading.Thread(target=self._run, args=(load,), name="engine", daemon=True).start()

    def submit(self, work: Work | Job | list[Ready]) -> None:
        """Of a Work, the loop takes the requests and the cancellations."""
        self._inbox.put(work)

    def stop(self) -> None:
        self._inbox.put(None)

    def _run(self, load: Callable[[], Replica]) -> None:
        try:
            replica = load()
            self._engine = replica.engine
            self._queue = PipelineQueue(replica.pipelines, alone=not replica.engine)
            self.loaded.set_result(replica)
            try:
                self._serve()
            finally:
                for pipeline in list(replica.pipelines.values()):
                    pipeline.forms.stop_build()
                if replica.engine:
                    replica.engine.close()
        except Exception as error:
            if self.loaded.done():
                logger.exception("the engine crashed")
            else:
                self.loaded.set_exception(error)
        finally:
            self.ended.set_result(None)

    def _serve(self) -> None:
        engine, queue = self._engine, self._queue
        if engine and engine.transfers:  # its tiers' costs, and what the disk has kept
            self._report(Step([], engine.usage(), cache=engine.scheduler.take_changes()))
        turn_s = MIN_TURN_S  # what is left of the pipelines' turn
        while True:
            self.turn_began = math.inf
            arrived = []
            if not (queue.busy or (engine and engine.has_work)):
                try:
                    arrived = [self._inbox.get(timeout=_CHORE_POLL_S)]
                except Empty:
                    continue
            arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
            self.turn_began = time.monotonic()
            outputs: list[Output] = []
            for work in arrived:
                if work is None:
                    return
                outputs += self._take(work)

            start, ended = time.perf_counter(), []
            if queue.busy and not engine:
                ended = queue.advance(MIN_TURN_S)
            elif queue.busy and turn_s > 0:
                ended = queue.advance(turn_s)
                turn_s -= time.perf_counter() - start
            elif engine:
                outputs += engine.step()
                turn_s = max(MIN_TURN_S, time.perf_counter() - start)
            load = (engine.usage() if engine else Load())._replace(pipeline_requests=len(queue))
            cache = engine.scheduler.take_changes() if engine else []
            self._report(Step(outputs, load, list(map(self._reply, ended)), cache))

    def _take(self, work: Work | Job | list[Ready]) -> list[Output]:
        """Returns the refusals. The router checks requests too, so any is its fault."""
        if isinstance(work, Job):
            self._queue.add(work)
            return []
        if isinstance(work, list):
            return [refusal for ready in work for refusal in self._add(*ready)]
        refusals = [refusal for request in work.requests for refusal in self._add(request)]
        for request_id in work.cancelled:
            self._queue.cancel(request_id)
            if self._engine:
                self._engine.cancel(request_id)
        return refusals

    def _add(self, request: Request, matcher: Matcher | None = None) -> list[Output]:
        try:
            if not self._engine:
                raise InvalidRequest("model", "this worker runs pipelines only")
            self._engine.add(request, matcher)
        except InvalidRequest as error:
            return [Reply.failure(request.id, error).as_output()]
        return []

    def _reply(self, job: Job) -> Reply:
        if job.error:
            return Reply.failure(job.id, job.error)
        result, now = job.pipeline.result(job), time.perf_counter()
        ended_ago = {node: now - end for node, end in job.ends.items()}
        facts = result.timings, result.catalogues, result.tokens, ended_ago
        return Reply(job.id, [dict(result), *facts])
