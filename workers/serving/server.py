"""A worker's end of the channel, from its start to its drain or its crash."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from volery.protos.api.request import Request
from volery.protos.wire.channel import HEARTBEAT_S, Channel
from volery.protos.wire.frames import (
    BadFrame,
    Endpoint,
    Load,
    Reply,
    Step,
    Work,
    WorkerState,
)
from volery.workers.pipelines.job import Job
from volery.workers.serving.adapter_queue import AdapterQueue
from volery.workers.serving.cache_mirror import CacheMirror
from volery.workers.serving.connections import Connections
from volery.workers.serving.grammar_queue import GrammarQueue
from volery.workers.serving.loop import WorkerLoop
from volery.workers.serving.pipeline_calls import PipelineCalls
from volery.workers.serving.replica import Replica

logger = logging.getLogger(__name__)

_QUIET_S = 0.3  # a draining worker that is idle for so long has nothing on its way
_HEIRS_S = 2 * HEARTBEAT_S  # the same for one with tiers: its heirs are told with their heartbeats
_BUSY_S = 2  # a request counts for so long, or autoscaling would miss short ones


class WorkerServer:
    def __init__(self, worker_id: str, host: str, stall_limit_s: float = math.inf) -> None:
        self._stall_limit_s = stall_limit_s
        self._state: WorkerState = "serving"
        self._last_work = -math.inf  # when a router last had any here
        self._id = worker_id
        self._host = host
        self._secret = secrets.token_hex(32)
        self.connections = Connections()
        self._cache = CacheMirror()
        self._load = Load()
        self._stalled: dict[str, Any] = {}  # Load's fields, as of the last heartbeat

    async def start(self, load: Callable[[], Replica]) -> Endpoint:
        """Load the replica, then listen on a free port."""
        events = asyncio.get_running_loop()
        self._loop = WorkerLoop(load, lambda step: events.call_soon_threadsafe(self._relay, step))
        self._replica = await asyncio.wrap_future(self._loop.loaded)
        grammars = self._replica.engine.grammars if self._replica.engine else None
        self._grammar_queue = GrammarQueue(grammars, self._loop.submit, self._refuse)
        self._grammar_queue.start()
        adapters = self._replica.engine.adapters if self._replica.engine else None
        self._adapter_queue = AdapterQueue(adapters, self._grammar_queue.accept, self._refuse)
        transfers = self._replica.transfers
        self._kv_server = transfers.serve(self._host) if transfers else None
        self._listener = await asyncio.start_server(self._serve_router, self._host, 0)
        self._lifetime = asyncio.create_task(self._beat_while_alive())
        port = self._listener.sockets[0].getsockname()[1]
        return Endpoint(self._id, self._host, port, self._secret)

    @property
    def healthy(self) -> bool:
        return self._state in ("serving", "draining") and not self._loop.ended.done()

    def pressure(self) -> dict[str, float]:
        """What autoscaling goes by. Each choice counts as a request, once it is here."""
        load = self._load
        here = load.running + load.waiting + load.pipeline_requests
        was_busy = time.monotonic() < self._last_work + _BUSY_S
        return {
            "open_requests": max(here + self.connections.booked.queued, was_busy),
            "kv_use": self._replica.kv_use(load),
        }

    async def stop(self, drain_s: float = 0) -> None:
        """The routers send nothing more, unless they have no other worker. What is unfinished
        after `drain_s` moves to another. Other workers may read its tiers until then."""
        if self.healthy:
            self._state, deadline = "draining", time.monotonic() + drain_s
            self._last_work = time.monotonic()
            if self._kv_server and self.connections.routers:
                self._kv_server.needed_until = time.monotonic() + _HEIRS_S
            self._relay(Step((), self._load))
            while self.healthy and (now := time.monotonic()) < deadline:
                is_read = self._kv_server and now < self._kv_server.needed_until
                if not (self.connections.open_calls or is_read or now < self._last_work + _QUIET_S):
                    break
                await asyncio.sleep(0.05)
            self._state = "drained"
        self._loop.stop()
        await self._lifetime

    async def _beat_while_alive(self) -> None:
        """When the engine ends or stalls, hang up: the routers then move its requests."""
        ended = asyncio.wrap_future(self._loop.ended)
        while self.healthy:
            if time.monotonic() - self._loop.turn_began > self._stall_limit_s:
                logger.error("the engine has been in one step for over %g s", self._stall_limit_s)
                break
            self._adapter_queue.forget_all_but(self.connections.open_calls)
            stalled = self._grammar_queue.stalled() + self._adapter_queue.held
            self._stalled = {
                "stalled_sequences": sum(len(x.unfinished()) for x in stalled),
                "stalled_tokens": sum(len(x.prompt_ids) for x in stalled),
            }
            self._relay(Step((), self._load, pipelines=self._replica.pipeline_states()))
            await asyncio.wait([ended], timeout=HEARTBEAT_S)
        if self._state != "drained":
            self._state = "crashed"
        self._relay(Step((), self._load))
        self._listener.close()
        self._grammar_queue.close()
        for router in self.connections.routers:
            router.close()
        if self._kv_server:
            await asyncio.to_thread(self._kv_server.close)

    async def _serve_router(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        router = Channel(reader, writer)
        pipeline_calls = PipelineCalls(
            self._replica, self._submit, self._reply, self._adapter_queue.check
        )
        try:
            await router.accept(self._secret)
            router.send(self._replica.describe(self._kv_server.peer if self._kv_server else None))
            work = Work(wants_snapshot=True)
            while True:
                self._accept(router, work)
                pipeline_calls.accept(work)
                work = await router.receive(Work)
        except BadFrame as error:
            logger.warning("dropped a connection: %s", error)
        except ConnectionError:
            pass
        finally:
            router.close()
            pipeline_calls.close()
            self._hand_over([], cancelled=self.connections.remove(router))

    def _accept(self, router: Channel, work: Work) -> None:
        if work.wants_snapshot:
            self.connections.send_snapshot(router, self._cache.snapshot())
        self.connections.note(router, work)
        self._hand_over(work.requests, work.cancelled)
        if transfers := self._replica.transfers:
            for bequest in work.bequests:
                asyncio.get_running_loop().run_in_executor(None, transfers.inherit, bequest)

    def _hand_over(self, requests: Sequence[Request], cancelled: Sequence[str]) -> None:
        self._adapter_queue.accept(requests, cancelled)
        if cancelled:
            self._loop.submit(Work(cancelled=cancelled))

    def _submit(self, job: Job) -> None:
        if job.id in self.connections.open_calls:
            self._loop.submit(job)

    def _reply(self, reply: Reply) -> None:
        """It may be that of a change, which the other routers must hear of."""
        states = self._replica.pipeline_states()
        self._relay(Step((), self._load, replies=[reply], pipelines=states))

    def _refuse(self, request_id: str, error: Exception) -> None:
        self._relay(Step([Reply.failure(request_id, error).as_output()], self._load))

    def _relay(self, step: Step) -> None:
        self._load = step.load._replace(**self._stalled)
        if self.connections.open_calls:
            self._last_work = time.monotonic()
        for changes in step.cache:
            self._cache.apply(changes)
        self.connections.send(step._replace(load=self._load, state=self._state))
