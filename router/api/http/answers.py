"""Serialises and sends replies. A large one is made and sent in parts, each short work."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from volery.protos.api.errors import InvalidRequest
from volery.router.api.http.errors import Json, error_response

MAX_REPLY_BYTES = 256 << 20  # of a whole reply, or of what a stream has ready at once
_WRITE_BYTES = 256 << 10

_JSON_TYPE = b"content-type", b"application/json"
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

Parts = list[bytes]


def json_response(value: object, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def json_array(entries: Iterable[object]) -> orjson.Fragment:
    """Each entry is serialised as it is made, so no million objects are ever alive at once."""
    return orjson.Fragment(b"[%b]" % b",".join(map(orjson.dumps, entries)))


def json_parts(fields: Json, key: str, entries: Iterable[bytes]) -> Parts:
    """An object of these fields and one more, a list whose entries are serialised already."""
    return [orjson.dumps(fields | {key: []}).removesuffix(b"[]}"), *json_list(entries), b"}"]


def json_list(entries: Iterable[bytes]) -> Parts:
    parts = [b"["]
    for number, entry in enumerate(entries):
        parts += (b",", entry) if number else (entry,)
    return [*parts, b"]"]


def as_event(value: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


def as_named_event(value: Json) -> bytes:
    return b"event: %b\n%b" % (value["type"].encode(), as_event(value))


def check_reply_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        problem = f"its reply is over {MAX_REPLY_BYTES >> 20} MiB; ask for less at a time"
        raise InvalidRequest("request", problem)


class Answer(Response):
    """Work that stops when its client hangs up."""

    def __init__(self, work: Callable[["_Sender"], Awaitable[None]]) -> None:
        self._work, self.background = work, None

    @classmethod
    def whole(cls, make: Callable[[], Awaitable[Parts]]) -> "Answer":
        async def work(sender: _Sender) -> None:
            try:
                parts = await make()
            except Exception as error:
                await sender.refuse(error)
            else:
                length = b"content-length", b"%d" % sum(map(len, parts))
                await sender.start(200, [_JSON_TYPE, length])
                await sender.write(parts, more=False)

        return cls(work)

    @classmethod
    def events(
        cls, batches: AsyncGenerator[Parts, None], ending: Callable[[Exception | None], Parts]
    ) -> "Answer":
        """The status waits for the first events, so any error before them is an HTTP error. A later
        one is given to `ending`."""

        async def work(sender: _Sender) -> None:
            started = False
            try:
                async with aclosing(batches):
                    async for events in batches:
                        if not started:
                            await sender.start(200, _EVENT_HEADERS)
                            started = True
                        await sender.write(events, more=True)
            except Exception as error:
                if not started:
                    await sender.refuse(error)
                    return
                last = ending(error)
            else:
                last = ending(None)
            await sender.write(last, more=False)

        return cls(work)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._work(_Sender(scope, send)))
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so this is all it gets
        hang_up.add_done_callback(lambda _: work.cancel())
        try:
            await asyncio.wait([work])
        finally:
            hang_up.cancel()


class _Sender:
    def __init__(self, scope: Scope, send: Send) -> None:
        self._connection, self._send = scope["state"]["connection"], send
        self._path = scope["path"]

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def refuse(self, error: Exception) -> None:
        response = error_response(error, self._path)
        await self.start(response.status_code, response.raw_headers)
        await self.write([bytes(response.body)], more=False)

    async def write(self, parts: Parts, more: bool) -> None:
        self._connection.reply_bytes = sum(map(len, parts))
        chunk = bytearray()
        for part in parts:
            for at in range(0, len(part), _WRITE_BYTES):
                if len(chunk) >= _WRITE_BYTES:
                    await self._write(chunk, more=True)
                    await asyncio.sleep(0)  # the transport takes it, and pauses us if it is full
                chunk += part[at : at + _WRITE_BYTES]
        await self._write(chunk, more)
        self._connection.reply_bytes = 0

    async def _write(self, chunk: bytearray, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": bytes(chunk), "more_body": more})
        chunk.clear()
