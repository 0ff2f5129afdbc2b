"""One router's pipeline requests and updates, prepared beside the device's work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from volery.protos.api.errors import GenerationFailed, InvalidRequest, Unavailable
from volery.protos.api.request import Adapter
from volery.protos.wire.frames import Reply, Run, UpdateCall, Work
from volery.workers.pipelines.job import Job
from volery.workers.serving.replica import Replica
from volery.workers.serving.updates import Updates

logger = logging.getLogger(__name__)


class PipelineCalls:
    def __init__(
        self,
        replica: Replica,
        submit: Callable[[Job], None],
        reply: Callable[[Reply], None],
        check_adapter: Callable[[str], Awaitable[Adapter]],
    ) -> None:
        self._check_adapter = check_adapter
        self._pipelines, self._submit, self._reply = replica.pipelines, submit, reply
        self._updates = Updates(replica)
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, work: Work) -> None:
        before = None
        for run in work.runs:
            before = self._start(run.id, self._prepare(run, before))
        for call in work.updates:
            self._start(call.id, self._answer(call))

    def close(self) -> None:
        self._updates.discard()

    def _start(self, call_id: str, handling: Awaitable[None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await handling
            except Exception as error:
                if not isinstance(error, InvalidRequest | GenerationFailed | Unavailable):
                    logger.exception("a pipeline call failed")
                self._reply(Reply.failure(call_id, error))

        self._tasks.add(task := asyncio.create_task(guarded()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _prepare(self, run: Run, before: asyncio.Task[None] | None) -> None:
        """A round's requests are tokenised side by side, and keep their order."""
        if not (pipeline := self._pipelines.get(run.pipeline)):
            raise InvalidRequest("pipeline", "this worker does not have it")
        try:
            job = await asyncio.to_thread(pipeline.prepare, run.id, run.inputs)
        finally:
            if before:
                await asyncio.wait([before])
        job.ordered, job.precedence = run.ordered, run.precedence
        self._submit(job)

    async def _answer(self, call: UpdateCall) -> None:
        if call.action == "adapter":
            self._reply(Reply(call.id, await self._check_adapter(*call.arguments)))
        else:
            self._reply(Reply(call.id, await self._updates.answer(call)))
