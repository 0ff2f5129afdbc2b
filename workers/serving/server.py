"""A worker's end of the channel. It serves any number of routers, as two overlap in an upgrade."""

import asyncio
import hmac
import logging
import math
import os
import secrets
import time
from array import array
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import ModelLimits
from volery.protos.pipeline.messages import PipelineState
from volery.protos.wire.channel import HEARTBEAT_S, Channel
from volery.protos.wire.frames import (
    VERSION,
    BadFrame,
    CacheChanges,
    CatalogueCall,
    Endpoint,
    Hello,
    Load,
    Reply,
    Run,
    Step,
    Tokens,
    Welcome,
    Work,
    WorkerState,
)
from volery.workers.serving.catalogue_calls import CatalogueCalls
from volery.workers.serving.grammar_queue import GrammarQueue
from volery.workers.serving.loop import WorkerLoop
from volery.workers.serving.replica import Replica

logger = logging.getLogger(__name__)

_QUIET_S = 0.3  # a draining worker that is idle for so long has nothing on its way
_MAX_HELLO_BYTES = 1024  # all that a stranger can make the worker read


@dataclass(slots=True)
class _Owner:
    router: Channel
    choices_left: int = 1
    started: bool = False


class WorkerServer:
    def __init__(self, worker_id: str, host: str, stall_limit_s: float = math.inf) -> None:
        self._stall_limit_s = stall_limit_s
        self._state: WorkerState = "serving"
        self._last_work = 0.0  # when a router last had any here
        self._id = worker_id
        self._host = host
        self._secret = secrets.token_hex(32)
        self._routers: dict[Channel, int] = {}  # each with its queue for this worker
        self._catalogue_calls: dict[Channel, CatalogueCalls] = {}
        self._owners: dict[str, _Owner] = {}
        self._load = Load()
        self._stalled: dict[str, int] = {}  # as of the last heartbeat
        # The engine's cache as of the last relayed step, so that a snapshot need not wait for one.
        self._cached: set[int] = set()
        self._serial = 0
        self._helpers: set[asyncio.Task[None]] = set()

    async def start(self, load: Callable[[], Replica]) -> Endpoint:
        """Load the replica, then listen on a free port."""
        events = asyncio.get_running_loop()
        self._loop = WorkerLoop(load, lambda step: events.call_soon_threadsafe(self._relay, step))
        self._replica = await asyncio.wrap_future(self._loop.loaded)
        grammars = self._replica.engine.grammars if self._replica.engine else None
        self._grammar_queue = GrammarQueue(grammars, self._loop.submit, self._refuse)
        await self._grammar_queue.start()
        self._listener = await asyncio.start_server(self._serve_router, self._host, 0)
        self._lifetime = asyncio.create_task(self._beat_while_alive())
        port = self._listener.sockets[0].getsockname()[1]
        return Endpoint(self._id, self._host, port, self._secret)

    @property
    def healthy(self) -> bool:
        return self._state in ("serving", "draining") and not self._loop.ended.done()

    def pressure(self) -> dict[str, float]:
        """What autoscaling goes by. Each choice counts as a request, once it is here."""
        load, engine = self._load, self._replica.engine
        here = load.running + load.waiting + load.pipeline_requests
        return {
            "open_requests": here + sum(self._routers.values()),
            "kv_use": load.kv_blocks_in_use / engine.runner.num_blocks if engine else 0,
        }

    async def stop(self, drain_s: float = 0) -> None:
        """The routers send nothing more, unless they have no other worker. What is unfinished
        after `drain_s` moves to another."""
        if self.healthy:
            self._state, deadline = "draining", time.monotonic() + drain_s
            self._last_work = time.monotonic()
            self._relay(Step((), self._load))
            while self.healthy and (now := time.monotonic()) < deadline:
                if not self._owners and now > self._last_work + _QUIET_S:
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
            stalled = self._grammar_queue.stalled()
            self._stalled = {
                "stalled_sequences": sum(len(x.unfinished()) for x in stalled),
                "stalled_tokens": sum(len(x.prompt_ids) for x in stalled),
            }
            self._relay(Step((), self._load, pipelines=self._pipeline_states()))
            await asyncio.wait([ended], timeout=HEARTBEAT_S)
        if self._state != "drained":
            self._state = "crashed"
        self._relay(Step((), self._load))
        self._listener.close()
        self._grammar_queue.close()
        for router in self._routers:
            router.close()

    async def _serve_router(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        router = Channel(reader, writer)
        try:
            hello = await router.receive(Hello, _MAX_HELLO_BYTES)
            if not hmac.compare_digest(str(hello.secret).encode(), self._secret.encode()):
                raise BadFrame("wrong secret")
            if hello.version != VERSION:
                raise BadFrame(f"channel version {hello.version}; this worker has {VERSION}")
            router.send(self._welcome())
            self._send_snapshot(router)
            self._routers[router] = 0
            self._catalogue_calls[router] = CatalogueCalls(self._replica.pipelines)
            while True:
                self._accept(router, work := await router.receive(Work))
                self._routers[router] = work.backlog
        except BadFrame as error:
            logger.warning("dropped a connection: %s", error)
        except ConnectionError:
            pass
        finally:
            router.close()
            self._routers.pop(router, None)
            self._catalogue_calls.pop(router, None)
            orphans = [id for id, owner in self._owners.items() if owner.router is router]
            self._accept(router, Work(cancelled=orphans))

    def _welcome(self) -> Welcome:
        engine, decoder = self._replica.engine, self._replica.decoder
        return Welcome(
            os.getpid(),
            decoder.kernels.device.type,
            decoder.kernels.name,
            engine.scheduler.blocks.block_size if engine else 1,
            self._replica.step_tokens,
            engine.options.batching if engine else "",
            engine.limits if engine else ModelLimits(decoder.config.vocab_size, 0, 0),
            self._pipeline_states(),
        )

    def _pipeline_states(self) -> dict[str, PipelineState]:
        return {name: pipeline.state for name, pipeline in self._replica.pipelines.items()}

    def _send_snapshot(self, router: Channel) -> None:
        cache = CacheChanges(self._serial, array("Q", self._cached).tobytes(), whole=True)
        router.send(Step((), self._load, cache=cache))

    def _accept(self, router: Channel, work: Work) -> None:
        if work.wants_snapshot:
            self._send_snapshot(router)
        calls: list[Run | CatalogueCall] = [*work.runs, *work.catalogue_calls]
        task = None
        for call in calls:
            self._owners[call.id] = _Owner(router)
            handling = (
                self._run(call, task) if isinstance(call, Run) else self._catalogue(router, call)
            )
            task = self._help(self._guarded(call.id, handling))
        for request in work.requests:
            self._owners[request.id] = _Owner(router, len(request.unfinished()))
        for request_id in work.cancelled:
            self._owners.pop(request_id, None)
        self._grammar_queue.accept(work.requests, work.cancelled)
        if work.cancelled:
            self._loop.submit(Work(cancelled=work.cancelled))

    def _help(self, handling: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._helpers.add(task := asyncio.create_task(handling))
        task.add_done_callback(self._helpers.discard)
        return task

    def _refuse(self, request_id: str, error: Exception) -> None:
        self._relay(Step([Reply.failure(request_id, error).as_output()], self._load))

    async def _guarded(self, call_id: str, handling: Awaitable[None]) -> None:
        try:
            await handling
        except Exception as error:
            if not isinstance(error, InvalidRequest):
                logger.exception("a pipeline call failed")
            self._relay(Step((), self._load, [Reply.failure(call_id, error)]))

    async def _run(self, run: Run, before: asyncio.Task[None] | None) -> None:
        """The user's text is tokenised beside the device's work. A round keeps its order."""
        if not (pipeline := self._replica.pipelines.get(run.pipeline)):
            raise InvalidRequest("pipeline", "this worker does not have it")
        try:
            job = await asyncio.to_thread(pipeline.prepare, run.id, run.inputs)
        finally:
            if before:
                await asyncio.wait([before])
        job.ordered = run.ordered
        if run.id in self._owners:
            self._loop.submit(job)

    async def _catalogue(self, router: Channel, call: CatalogueCall) -> None:
        reply = Reply(call.id, await self._catalogue_calls[router].answer(call))
        self._relay(Step((), self._load, [reply]))

    def _relay(self, step: Step) -> None:
        """Send each router its own outputs, and everyone the load and the cache's changes."""
        self._load = step.load._replace(**self._stalled)
        if self._owners:
            self._last_work = time.monotonic()
        if step.cache:
            self._serial = step.cache.serial
            self._cached.difference_update(array("Q", step.cache.evicted))
            self._cached.update(array("Q", step.cache.stored))
        parts: dict[Channel, tuple[list[Output], list[Output]]] = {
            x: ([], []) for x in self._routers
        }
        for x in step.outputs:
            if owner := self._owners.get(x.request_id):
                more = x.index or x.finish_reason or x.logprobs or x.reasoning or x.error
                parts[owner.router][owner.started and not more].append(x)
                owner.started |= not x.index
                owner.choices_left -= x.finish_reason is not None
                if x.error or not owner.choices_left:
                    del self._owners[x.request_id]
        replies: dict[Channel, list[Reply]] = {}
        for reply in step.replies:
            if owner := self._owners.pop(reply.id, None):
                replies.setdefault(owner.router, []).append(reply)
        for router, (outputs, plain) in parts.items():
            own, tokens = replies.get(router, ()), Tokens.of(plain)
            router.send(
                step._replace(
                    load=self._load, outputs=outputs, replies=own, tokens=tokens, state=self._state
                )
            )
