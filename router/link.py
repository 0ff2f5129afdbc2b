"""The router's end of the channel to one worker."""

import asyncio
import secrets
from typing import Any

from volery.protos.channel import HEARTBEAT_S, Channel
from volery.protos.errors import Unavailable
from volery.protos.frames import (
    VERSION,
    CatalogueCall,
    Endpoint,
    Hello,
    Load,
    Reply,
    Request,
    Run,
    Step,
    Welcome,
    Work,
)
from volery.protos.pipeline.messages import CatalogueFile, CatalogueState, PipelineResult
from volery.router.streams import Stream

_CONNECT_TIMEOUT_S = 5


class WorkerLink:
    def __init__(self, worker_id: str, channel: Channel, welcome: Welcome) -> None:
        self.id = worker_id
        self.about = welcome
        self.load = Load()  # as the worker last reported it
        self.num_in_flight = 0
        self._channel = channel
        self._streams: dict[str, tuple[Stream, int]] = {}  # with the choices that it counts for
        self._calls: dict[str, asyncio.Future[Reply]] = {}
        self._unsent: list[Request | Run | CatalogueCall | str] = []  # a string cancels its id
        self._broken = False

    @classmethod
    async def connect(cls, endpoint: Endpoint) -> "WorkerLink":
        """Raises OSError if the worker cannot be reached, or turns the router away."""
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = Channel(*await asyncio.open_connection(endpoint.host, endpoint.port))
        try:
            channel.send(Hello(VERSION, endpoint.secret))
            return cls(endpoint.worker_id, channel, await channel.receive(Welcome))
        except BaseException:
            channel.close()
            raise

    def submit(self, request: Request, stream: Stream) -> None:
        self._streams[request.id] = stream, request.params.n
        self.num_in_flight += request.params.n
        self._send_soon(request)

    def cancel(self, request_id: str) -> None:
        """Does nothing if the request has ended."""
        if request_id in self._streams:
            self._forget(request_id)
            self._send_soon(request_id)

    async def run(self, run: Run) -> PipelineResult:
        outputs, timings, versions = await self._call(run)
        return PipelineResult(outputs, timings=timings, catalogues=versions, worker=self.id)

    async def get_catalogue(self, pipeline: str, name: str) -> tuple[CatalogueFile, CatalogueState]:
        state, file = await self._call(CatalogueCall(secrets.token_hex(8), pipeline, name, None))
        return CatalogueFile(*file), CatalogueState(*state)

    async def put_catalogue(self, pipeline: str, name: str, file: CatalogueFile) -> CatalogueState:
        fields, _ = await self._call(CatalogueCall(secrets.token_hex(8), pipeline, name, file))
        self.about.pipelines[pipeline].catalogues[name] = state = CatalogueState(*fields)
        return state

    def close(self) -> None:
        """Makes `relay` end."""
        self._channel.close()

    async def relay(self) -> None:
        """Pass outputs to their streams until the link breaks, then fail those that remain."""
        heartbeat = asyncio.create_task(self._beat())
        try:
            while True:
                step = await self._channel.receive(Step)
                self.load = step.load
                for output in step.outputs:
                    if entry := self._streams.get(output.request_id):
                        entry[0].put(output)
                        if entry[0].ended:
                            self._forget(output.request_id)
                for reply in step.replies:
                    if (waiter := self._calls.get(reply.id)) and not waiter.done():
                        waiter.set_result(reply)
        finally:
            self._broken = True
            heartbeat.cancel()
            self._channel.close()
            for request_id in list(self._streams):
                self._forget(request_id).fail(self._lost())
            for waiter in self._calls.values():
                if not waiter.done():
                    waiter.set_exception(self._lost())

    async def _call(self, call: Run | CatalogueCall) -> Any:
        if self._broken:
            raise self._lost()
        self._calls[call.id] = asyncio.get_running_loop().create_future()
        self.num_in_flight += 1
        self._send_soon(call)
        try:
            return (await self._calls[call.id]).unwrap()
        except asyncio.CancelledError:
            self._send_soon(call.id)
            raise
        finally:
            del self._calls[call.id]
            self.num_in_flight -= 1

    def _lost(self) -> Unavailable:
        return Unavailable(f"worker {self.id} was lost")

    def _forget(self, request_id: str) -> Stream:
        stream, choices = self._streams.pop(request_id)
        self.num_in_flight -= choices
        return stream

    def _send_soon(self, item: Request | Run | CatalogueCall | str) -> None:
        """All that one turn of the event loop brings goes out as one frame."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        self._unsent.append(item)

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, []
        kinds = Request, str, Run, CatalogueCall  # Work's fields
        self._channel.send(Work._make([x for x in unsent if type(x) is kind] for kind in kinds))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send()
