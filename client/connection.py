"""How both clients connect."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from volery.client.proxies import is_local

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # a connection for each client, to spread over routers
]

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
