"""The router's end of the channel to one worker."""

import asyncio

from volery.protos.channel import HEARTBEAT_S, Channel
from volery.protos.errors import Unavailable
from volery.protos.frames import VERSION, Endpoint, Hello, Load, Request, Step, Welcome, Work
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
        self._requests: list[Request] = []
        self._cancelled: list[str] = []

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
        self._send_soon()
        self._requests.append(request)

    def cancel(self, request_id: str) -> None:
        """Does nothing if the request has ended."""
        if request_id in self._streams:
            self._forget(request_id)
            self._send_soon()
            self._cancelled.append(request_id)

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
        finally:
            heartbeat.cancel()
            self._channel.close()
            for request_id in list(self._streams):
                self._forget(request_id).fail(Unavailable(f"worker {self.id} was lost"))

    def _forget(self, request_id: str) -> Stream:
        stream, choices = self._streams.pop(request_id)
        self.num_in_flight -= choices
        return stream

    def _send_soon(self) -> None:
        """All that one turn of the event loop brings goes out as one frame."""
        if not self._requests and not self._cancelled:
            asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        work = Work(self._requests, self._cancelled)
        self._requests, self._cancelled = [], []
        self._channel.send(work)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send()
