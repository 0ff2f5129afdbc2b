"""Clients that cost as little as they can, since they share the cores with what they measure.

`call` asks for one token. `stream` asks for several, and yields the number in each piece.
"""

import asyncio
from collections.abc import AsyncIterator

import orjson

from volery.client.connection import open_aio_channel, open_channel
from volery.protos import volery_pb2 as pb
from volery.protos.api.request import Request
from volery.protos.api.sampling import SamplingParams
from volery.protos.volery_pb2_grpc import VoleryStub
from volery.protos.wire.channel import Channel
from volery.protos.wire.frames import Endpoint, Step, Welcome, Work

PROMPT = "Where do puffins nest, and how many eggs do they lay in a year?"


class GrpcCaller:
    def __init__(self, port: int) -> None:
        self._stub = VoleryStub(open_aio_channel(f"127.0.0.1:{port}"))
        self._blocking = VoleryStub(open_channel(f"127.0.0.1:{port}"))

    async def call(self, prompt: str) -> None:
        """It blocks, since grpc.aio's change of thread would count as the router's time."""
        self._blocking.Generate(pb.GenerateRequest(text=prompt, params={"max_tokens": 1}))

    async def stream(self, prompt: str, tokens: int) -> AsyncIterator[int]:
        request = pb.GenerateRequest(text=prompt, params={"max_tokens": tokens})
        async for reply in self._stub.GenerateStream(request):
            yield len(reply.choices[0].token_ids)


class HttpCaller:
    def __init__(self, port: int) -> None:
        self._port = port
        self._kept: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, prompt: str) -> None:
        self._kept = self._kept or await asyncio.open_connection("127.0.0.1", self._port)
        head = await _post(*self._kept, prompt=prompt, max_tokens=1)
        await self._kept[0].readexactly(int(head.split(b"content-length:")[1].split()[0]))

    async def stream(self, prompt: str, tokens: int) -> AsyncIterator[int]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            body = {"prompt": prompt, "max_tokens": tokens, "return_token_ids": True}
            await _post(reader, writer, stream=True, **body)
            while (event := (await reader.readuntil(b"\n\n")).partition(b"data: ")[2])[:1] == b"{":
                yield len(orjson.loads(event)["choices"][0]["token_ids"])
        finally:
            writer.close()


class DirectCaller:
    """It speaks to a worker as a router does."""

    def __init__(self, worker: Endpoint) -> None:
        self._worker = worker
        self._channel: Channel | None = None

    async def call(self, prompt: str) -> None:
        if not self._channel:
            self._channel = await Channel.dial(self._worker)
            await self._channel.receive(Welcome)
        self._channel.send(Work([Request("", [*prompt.encode()], SamplingParams(max_tokens=1))]))
        while not (await self._channel.receive(Step)).outputs:
            pass


async def _post(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, **body: object
) -> bytes:
    data = orjson.dumps(body)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
        b"content-length: %d\r\n\r\n%b" % (len(data), data)
    )
    if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
        raise RuntimeError(head.decode().splitlines()[0])
    return head
