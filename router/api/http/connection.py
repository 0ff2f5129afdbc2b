"""One HTTP connection: uvicorn's, with the limits and deadlines that it lacks."""

import asyncio
from typing import Any

import httptools
import orjson
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from volery.router.api.http.errors import describe
from volery.router.limits.buffers import UNREAD_S, Buffers
from volery.router.limits.transfers import Transfer

MAX_HEAD_BYTES = 64 << 10  # the request line and the headers
MAX_PIPELINED = 64


class Connection(HttpToolsProtocol):
    def __init__(self, buffers: Buffers, **options: Any) -> None:
        super().__init__(**options)
        self.app_state = {"connection": self}
        self.reply_bytes = 0  # that the answer holds while it writes
        self._requests, self._replies = buffers.requests, buffers.replies
        self._head: Transfer | None = None  # while it waits for one
        self._unread: Transfer | None = None  # while its client is not reading
        self._head_bytes = 0
        self._unreported_bytes = 0  # that the parser has taken since it last called back
        self._plain_head = b""  # of a request that asked for an upgrade, without that

    def connection_made(self, transport: Any) -> None:
        super().connection_made(_Corked(transport))  # type: ignore[arg-type]
        self._head = self._requests.begin(self._refuse)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._stop_waiting_for_head()
        self._stop_waiting_for_reader()
        self.app_state = {}
        self.scope = self.cycle = None  # type: ignore[assignment]  # they point back at it
        self.pipeline.clear()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unreported_bytes += len(data)
        try:
            self._feed(data)
        except httptools.HttpParserError as error:
            own = isinstance(cause := error.__context__, HTTPException)
            self._refuse(cause if own else HTTPException(400, f"the request is not HTTP: {error}"))  # type: ignore[arg-type]
            return
        if self._unreported_bytes > MAX_HEAD_BYTES:
            self._refuse(_head_too_large())
        elif not self.cycle or self.cycle.response_complete:
            # It is a part of the next head, or the rest of a body that has been refused.
            self._head = self._head or self._requests.begin(self._refuse)
            self._requests.resize(self._head, self._head_bytes + self._unreported_bytes)
            self.flow.pause_reading()  # or one turn of the loop could read megabytes of it
            self.loop.call_soon(self._resume_reading)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + len(": \r\n"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            self._plain_head = self._head_without_upgrade()
            return
        if len(self.pipeline) == MAX_PIPELINED:
            raise HTTPException(429, f"over {MAX_PIPELINED} requests are pipelined")
        self._unreported_bytes = 0
        self._stop_waiting_for_head()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unreported_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread = self._replies.begin(lambda _: self.transport.abort())
        held = self.reply_bytes + self.transport.get_write_buffer_size()
        self._replies.resize(self._unread, held)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_waiting_for_reader()

    def _feed(self, data: bytes) -> None:
        """The parser stops for good after a head that asks for an upgrade, as Java's client's do.
        To decline, a new one is given the same request without that."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        if (method := self.parser.get_method()) == b"CONNECT":
            raise HTTPException(405, "this is not a proxy")
        version = self.parser.get_http_version().encode()
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *headers, b"\r\n"])

    def _count_head(self, size: int) -> None:
        self._head_bytes, self._unreported_bytes = self._head_bytes + size, 0
        if self._head_bytes > MAX_HEAD_BYTES:
            raise _head_too_large()

    def _refuse(self, error: Exception) -> None:
        """Hang up, saying why if a request has begun and no answer is under way."""
        answering = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if self.headers is not None and not (answering or self.pipeline):
            status, fields = describe(error)
            body = orjson.dumps(fields)
            head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
            self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], head % len(body), body))
        self.transport.close()

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _stop_waiting_for_head(self) -> None:
        if self._head:
            self._requests.end(self._head)
            self._head = None

    def _stop_waiting_for_reader(self) -> None:
        if self._unread:
            self._replies.end(self._unread)
            self._unread = None


def _head_too_large() -> HTTPException:
    return HTTPException(431, f"the request line and headers are over {MAX_HEAD_BYTES >> 10} KiB")


class _Corked:
    """A transport that sends all of one turn's writes together, such as a reply's head and body."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._parts:
            asyncio.get_running_loop().call_soon(self._flush)
        self._parts.append(data)

    def close(self) -> None:
        """A transport stays open for as long as it has anything to send."""
        self._flush()
        if not self._transport.is_closing() and self._transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(UNREAD_S, self._transport.abort)
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        data, self._parts = b"".join(self._parts), []
        if data and not self._transport.is_closing():
            self._transport.write(data)
