"""Frames over a TCP connection, each after its length in four bytes.

Tokens take this way and not a Serve handle, whose cost for each message would cap a router at a
few thousand tokens a second.
"""

import asyncio
from typing import TypeVar

from volery.protos.wire.frames import BadFrame, Frame, decode, encode

HEARTBEAT_S = 1.0  # each side sends at least this often
SILENCE_LIMIT_S = 20.0  # a peer that is silent for so long is gone
MAX_FRAME_BYTES = 1 << 30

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

    def send(self, frame: Frame) -> None:
        """Queue a frame. A broken connection shows in `receive`, not here."""
        if not self._writer.is_closing():
            data = encode(frame)
            self._writer.write(len(data).to_bytes(4, "little") + data)

    async def receive(self, kind: type[F], max_bytes: int = MAX_FRAME_BYTES) -> F:
        """Raises ConnectionError if the peer has gone, is silent or sends anything else."""
        try:
            async with asyncio.timeout(self._silence_limit_s):
                size = int.from_bytes(await self._reader.readexactly(4), "little")
                if size > max_bytes:
                    raise BadFrame(f"a frame of {size} bytes is over the limit of {max_bytes}")
                frame = decode(await self._reader.readexactly(size))
        except asyncio.IncompleteReadError as error:
            raise ConnectionError("the connection closed") from error
        except TimeoutError as error:
            raise ConnectionError(f"no heartbeat for {self._silence_limit_s:g} s") from error
        except OSError as error:
            raise ConnectionError(str(error)) from error
        if not isinstance(frame, kind):
            raise BadFrame(f"expected {kind.__name__}, got {type(frame).__name__}")
        return frame

    def close(self) -> None:
        """What a silent peer has not read is dropped, or the connection would never close."""
        if self._writer.transport.get_write_buffer_size():
            self._writer.transport.abort()
        self._writer.close()
