"""A worker's end of the channel. It serves any number of routers, as two overlap in an upgrade."""

import asyncio
import hmac
import logging
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from volery.protos.channel import HEARTBEAT_S, Channel
from volery.protos.frames import VERSION, BadFrame, Endpoint, Hello, Load, Step, Welcome, Work
from volery.protos.outputs import Output
from volery.workers.engine.engine import Engine
from volery.workers.loop import EngineLoop

logger = logging.getLogger(__name__)

_MAX_HELLO_BYTES = 1024  # all that a stranger can make the worker read


@dataclass(slots=True)
class _Owner:
    router: Channel
    choices_left: int


class WorkerServer:
    def __init__(self, worker_id: str, host: str) -> None:
        self._id = worker_id
        self._host = host
        self._secret = secrets.token_hex(32)
        self._routers: set[Channel] = set()
        self._owners: dict[str, _Owner] = {}
        self._load = Load()

    async def start(self, load: Callable[[], Engine]) -> Endpoint:
        """Load the engine, then listen on a free port."""
        events = asyncio.get_running_loop()
        self._loop = EngineLoop(load, lambda step: events.call_soon_threadsafe(self._relay, step))
        engine = await asyncio.wrap_future(self._loop.loaded)
        kernels, block_size = engine.runner.decoder.kernels, engine.scheduler.blocks.block_size
        self._welcome = Welcome(
            os.getpid(), kernels.device.type, kernels.name, block_size, engine.limits
        )
        self._listener = await asyncio.start_server(self._serve_router, self._host, 0)
        self._lifetime = asyncio.create_task(self._beat_while_alive())
        port = self._listener.sockets[0].getsockname()[1]
        return Endpoint(self._id, self._host, port, self._secret)

    @property
    def healthy(self) -> bool:
        return not self._loop.ended.done()

    async def stop(self) -> None:
        self._loop.stop()
        await self._lifetime

    async def _beat_while_alive(self) -> None:
        """When the engine ends, hang up: the routers then fail its requests and avoid it."""
        ended = asyncio.wrap_future(self._loop.ended)
        while not ended.done():
            self._relay(Step((), self._load))
            await asyncio.wait([ended], timeout=HEARTBEAT_S)
        self._listener.close()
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
            router.send(self._welcome)
            self._routers.add(router)
            while True:
                self._accept(router, await router.receive(Work))
        except BadFrame as error:
            logger.warning("dropped a connection: %s", error)
        except ConnectionError:
            pass
        finally:
            router.close()
            self._routers.discard(router)
            orphans = [id for id, owner in self._owners.items() if owner.router is router]
            self._accept(router, Work(cancelled=orphans))

    def _accept(self, router: Channel, work: Work) -> None:
        for request in work.requests:
            self._owners[request.id] = _Owner(router, request.params.n)
        for request_id in work.cancelled:
            self._owners.pop(request_id, None)
        if work.requests or work.cancelled:
            self._loop.submit(work)

    def _relay(self, step: Step) -> None:
        """Send each router its own outputs, and everyone the load."""
        self._load = step.load
        parts: dict[Channel, list[Output]] = {router: [] for router in self._routers}
        for output in step.outputs:
            if owner := self._owners.get(output.request_id):
                parts[owner.router].append(output)
                owner.choices_left -= output.finish_reason is not None
                if output.error or not owner.choices_left:
                    del self._owners[output.request_id]
        for router, outputs in parts.items():
            router.send(Step(outputs, step.load))
