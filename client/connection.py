"""How both clients connect, and when they try again."""

import random
import secrets
import time
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from volery.client.errors import VoleryError
from volery.client.proxies import is_local
from volery.protos import volery_pb2 as pb

DEFAULT_RETRY_S = 30.0  # longer than Serve takes to restart a router
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0

File = str | PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files. The default `ca` is the system's. The other two are for mutual TLS."""

    ca: File = None
    cert: File = None
    key: File = None

    def credentials(self) -> grpc.ChannelCredentials:
        """Internal."""
        if bool(self.cert) != bool(self.key):
            raise ValueError("a client's certificate and its key must be given together")
        files = self.ca, self.key, self.cert
        return grpc.ssl_channel_credentials(*(Path(x).read_bytes() if x else None for x in files))


def open_channel(address: str, tls: Tls | None = None) -> grpc.Channel:
    if tls:
        return grpc.secure_channel(address, tls.credentials(), _options(address))
    return grpc.insecure_channel(address, _options(address))


def open_aio_channel(
    address: str, credentials: grpc.ChannelCredentials | None = None
) -> grpc.aio.Channel:
    if credentials:
        return grpc.aio.secure_channel(address, credentials, _options(address))
    return grpc.aio.insecure_channel(address, _options(address))


def _options(address: str) -> list[tuple[str, int]]:
    return [*CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_local(address)))]


class Attempts:
    """One call's attempts. They share its deadline, and an idempotency key, so they pay once."""

    def __init__(
        self, request: pb.GenerateRequest | pb.RunRequest, timeout: float | None, retry_s: float
    ) -> None:
        request.idempotency_key = request.idempotency_key or secrets.token_hex(16)
        self.delivered = False  # some of a stream has been, so it cannot start again
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._retry_s, self._pause_s = retry_s, _FIRST_PAUSE_S
        self._give_up_at: float | None = None

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def pause_after(self, error: VoleryError) -> float:
        """How long to wait before the next attempt. Raises the error if there is to be none."""
        pause_s, now = self._pause_s * random.uniform(0.5, 1), time.monotonic()
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._give_up_at = self._give_up_at or now + self._retry_s
        in_time = now + pause_s < min(self._give_up_at, self._deadline or self._give_up_at)
        if error.code() != grpc.StatusCode.UNAVAILABLE or self.delivered or not in_time:
            raise error
        return pause_s
