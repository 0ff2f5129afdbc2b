"""How a worker reads another's tiers.

Bulk has threads and plain sockets of its own: on the routers' channel it would hold up tokens, and
be copied several times. A caller sends the secret that a router has told it, and one of:

    F count 0 0, keys           for each, until one is missing: a 1, its pages, their checksum
    L most heir heirs, model    if its fingerprint is that too, the labels of that heir's share

A key stands for the model, the tenant, the salt and the tokens, so knowing it is the right to it.
"""

import hmac
import io
import logging
import math
import secrets
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

from torch import Tensor

from volery.protos.api.request import KvPeer
from volery.protos.wire.block_hash import KEY_BYTES
from volery.protos.wire.frames import Bequest
from volery.workers.kv.tiers.copies import Item
from volery.workers.kv.tiers.stores import CHECKSUM_BYTES, checksum, contents_of
from volery.workers.kv.tiers.tier import Label, Tier

logger = logging.getLogger(__name__)

TIMEOUT_S = 5  # of silence
MOST_CALLERS, MOST_KEYS, MOST_HEIRS = 64, 1 << 22, 4096
_HEIR_PATIENCE_S = 5  # from a listing, until its heir must have begun to fetch
_CALL = struct.Struct("<64scIII")
_LABEL = struct.Struct(f"<{KEY_BYTES}s?{KEY_BYTES}sQI")


class PeerStore:
    """One fetch. From its first failure on, all is missing."""

    def __init__(self, peer: KvPeer, items: Sequence[Item]) -> None:
        self._stream: io.BufferedIOBase | None = None
        try:
            self._stream = _call(
                peer, b"F", len(items), body=b"".join(x.entry.label.key for x in items)
            )
        except OSError as error:
            logger.warning("no prefix could be fetched from %s: %s", peer.host, error)

    def read(self, items: Sequence[Item], rows: Tensor) -> list[bool]:
        return list(map(self._read, (x.entry.label.key for x in items), contents_of(items, rows)))

    def close(self) -> None:
        if stream := self._stream:
            self._stream = None
            stream.close()

    def _read(self, key: bytes, contents: memoryview) -> bool:
        try:
            if (stream := self._stream) and stream.read(1):
                stream.readinto(contents)
                if stream.read(CHECKSUM_BYTES) == checksum(key, contents):
                    return True
        except OSError as error:
            logger.warning("a fetch broke off: %s", error)
        self.close()
        return False


def list_share(bequest: Bequest, most_pages: int, fingerprint: bytes) -> list[Label]:
    """Raises OSError."""
    with _call(bequest.peer, b"L", most_pages, bequest.heir, bequest.heirs, fingerprint) as stream:
        data = stream.read(MOST_KEYS * _LABEL.size)
    whole = data[: len(data) - len(data) % _LABEL.size]
    return [
        Label(key, parent * has_parent, name, size)
        for key, has_parent, parent, name, size in _LABEL.iter_unpack(whole)
    ]


def _call(
    peer: KvPeer, kind: bytes, count: int, heir: int = 0, heirs: int = 0, body: bytes = b""
) -> io.BufferedIOBase:
    with socket.create_connection((peer.host, peer.port), TIMEOUT_S) as connection:
        connection.sendall(_CALL.pack(peer.secret.encode(), kind, count, heir, heirs) + body)
        return connection.makefile("rb")  # which keeps it open


class PeerServer(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, MOST_CALLERS

    def __init__(
        self, host: str, tier: Tier, fingerprint: bytes, read: Callable[[bytes], memoryview | None]
    ) -> None:
        """Heirs get what `tier` has. `read` gives the contents that a key has in any tier."""
        self.address_family = socket.getaddrinfo(host, 0)[0][0]
        super().__init__((host, 0), socketserver.BaseRequestHandler)
        self.peer = KvPeer(host, self.server_address[1], secrets.token_hex(32))
        self.needed_until = -math.inf  # on the monotonic clock
        self._fingerprint = fingerprint
        self._read, self._places = read, threading.Semaphore(MOST_CALLERS)
        self._share_out, self._sharing = lru_cache(1)(tier.share_out), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.1,), name="kv", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def verify_request(self, *_: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, *_: Any) -> None:
        try:
            request.settimeout(TIMEOUT_S)
            with request.makefile("rwb") as stream:
                secret, kind, count, heir, heirs = _CALL.unpack(stream.read(_CALL.size))
                if not hmac.compare_digest(secret, self.peer.secret.encode()):
                    logger.warning("dropped a call for KV with the wrong secret")
                elif kind == b"F" and count <= MOST_KEYS:
                    self._send(stream, stream.read(count * KEY_BYTES))
                elif kind == b"L" and heir < heirs <= MOST_HEIRS:
                    self._list(stream, count, heir, heirs)
        except (OSError, struct.error):  # the caller has gone, and computes instead
            pass
        finally:
            self._places.release()

    def _send(self, stream: io.BufferedIOBase, keys: bytes) -> None:
        for at in range(0, len(keys), KEY_BYTES):
            self.needed_until = max(self.needed_until, time.monotonic() + 1)
            if (contents := self._read(key := keys[at : at + KEY_BYTES])) is None:
                return
            stream.writelines([b"1", contents, checksum(key, contents)])

    def _list(self, stream: io.BufferedIOBase, most_pages: int, heir: int, heirs: int) -> None:
        if stream.read(len(self._fingerprint)) != self._fingerprint:  # a redeployment changed it
            return
        self.needed_until = time.monotonic() + _HEIR_PATIENCE_S
        with self._sharing:
            share = self._share_out(heirs)[heir][:MOST_KEYS]
        sizes = accumulate(max(label.size, 1) for label in share)
        for (key, parent, name, size), total in zip(share, sizes, strict=True):
            if total <= most_pages:
                stream.write(_LABEL.pack(key, bool(parent), parent, name, size))
