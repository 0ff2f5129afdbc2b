"""Frames over a TCP connection, each after its length in four bytes.

Tokens take this way and not a Serve handle, whose cost for each message would cap a router at a
few thousand tokens a second.
"""

import asyncio
import hmac
from typing import TypeVar

from volery.protos.wire.frames import VERSION, BadFrame, Endpoint, Frame, Hello, decode, encode

HEARTBEAT_S = 1.0  # each side sends at least this often
SILENCE_LIMIT_S = 20.0  # a peer that is silent for so long is gone
MAX_FRAME_BYTES = 1 << 30
_MAX_HELLO_BYTES = 1024  # all that a stranger can make a listener read
_CONNECT_TIMEOUT_S = 5

F = TypeVar("F", bound=Frame)


class Channel:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        silence_limit_s: float | None = None,
    ) -> None:
        self._silence_limit_s = silence_limit_s or SILENCE_LIMIT_S
        self._reader = reader
        self._writer = writer
        self._waits_since: float | None = None
        self._watch: asyncio.TimerHandle | None = None  # a timer for each frame would cost more

    @classmethod
    async def dial(cls, endpoint: Endpoint, silence_limit_s: float | None = None) -> "Channel":
        """Raises OSError."""
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            streams = await asyncio.open_connection(endpoint.host, endpoint.port)
        (channel := cls(*streams, silence_limit_s)).send(Hello(VERSION, endpoint.secret))
        return channel

    async def accept(self, secret: str) -> None:
        """The other end of `dial`. Raises ConnectionError."""
        hello = await self.receive(Hello, _MAX_HELLO_BYTES)
        if not hmac.compare_digest(str(hello.secret).encode(), secret.encode()):
            raise BadFrame("wrong secret")
        if hello.version != VERSION:
            raise BadFrame(f"channel version {hello.version}; this end has {VERSION}")

    @property
    def closed(self) -> bool:
        return self._writer.is_closing()

    def send(self, frame: Frame) -> None:
        """Queue a frame. A broken connection shows in `receive`, not here."""
        if not self.closed:
            data = encode(frame)
            self._writer.write(len(data).to_bytes(4, "little") + data)

    async def receive(self, kind: type[F], max_bytes: int = MAX_FRAME_BYTES) -> F:
        """Raises ConnectionError if the peer has gone, is silent or sends anything else."""
        self._waits_since = (events := asyncio.get_running_loop()).time()
        self._watch = self._watch or events.call_later(self._silence_limit_s, self._check_silence)
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "little")
            if size > max_bytes:
                raise BadFrame(f"a frame of {size} bytes is over the limit of {max_bytes}")
            frame = decode(await self._reader.readexactly(size))
        except asyncio.IncompleteReadError as error:
            raise ConnectionError("the connection closed") from error
        except OSError as error:
            raise ConnectionError(str(error)) from error
        finally:
            self._waits_since = None
        if not isinstance(frame, kind):
            raise BadFrame(f"expected {kind.__name__}, got {type(frame).__name__}")
        return frame

    def close(self) -> None:
        """What a silent peer has not read is dropped, or the connection would never close."""
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()
        self._writer.close()

    def _check_silence(self) -> None:
        events, self._watch = asyncio.get_running_loop(), None
        if self._waits_since is None:
            return
        if (left_s := self._waits_since + self._silence_limit_s - events.time()) > 0:
            self._watch = events.call_later(left_s, self._check_silence)
        else:
            self._reader.set_exception(OSError(f"no heartbeat for {self._silence_limit_s:g} s"))
