"""uvicorn on the router's own event loop.

Serve's HTTP proxy costs several times as much for each call, and queues without bound.
"""

import asyncio
import contextlib
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from volery.protos.address import join_address
from volery.protos.errors import SetupError
from volery.router.core import Router
from volery.router.http.app import build_app
from volery.router.options import FrontOptions
from volery.router.tls import ssl_context

_KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection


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
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        data, self._parts = b"".join(self._parts), []
        if data and not self._transport.is_closing():
            self._transport.write(data)


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(_Corked(transport))  # type: ignore[arg-type]


class HttpServer(uvicorn.Server):
    def __init__(self, router: Router, options: FrontOptions) -> None:
        """The port is shared, like gRPC's, since two routers overlap in an upgrade."""
        super().__init__(
            uvicorn.Config(
                build_app(router),
                http=_Protocol,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )
        self.config.load()
        self.config.ssl, host, port = ssl_context(options), options.host, options.http_port
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            bound = socket.create_server((host, port), family=family, reuse_port=True)
        except OSError as error:
            raise SetupError(f"cannot listen on {join_address(host, port)}: {error}") from error
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        self.port = bound.getsockname()[1]
        self._serving = asyncio.create_task(self.serve([bound]))

    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """They are Ray's."""
        return contextlib.nullcontext()

    async def stop(self, grace_s: float) -> None:
        """Take no more connections, and give those that are open so long to finish."""
        self.config.timeout_graceful_shutdown, self.should_exit = grace_s, True  # type: ignore[assignment]
        await self._serving
