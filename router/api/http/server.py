"""uvicorn on the router's own event loop.

Serve's HTTP proxy costs several times as much for each call, and queues without bound.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from functools import partial

import uvicorn
from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from volery.protos.api.address import join_address
from volery.protos.api.errors import SetupError, Unavailable
from volery.router.api.http.app import build_app
from volery.router.api.http.connection import Connection
from volery.router.api.http.errors import error_response
from volery.router.api.http.routes import with_request_ids
from volery.router.api.tls import ssl_context
from volery.router.core import Router
from volery.router.options import ApiOptions

_KEEP_ALIVE_S = 75  # longer than load balancers keep an idle connection


class HttpServer(uvicorn.Server):
    def __init__(
        self, router: Router, options: ApiOptions, scrape: Callable[[], Awaitable[bytes]]
    ) -> None:
        async def metrics(_: Request) -> Response:
            return Response(await scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

        (app := build_app(router)).add_route("/metrics", metrics)  # it needs no key, as in vLLM
        super().__init__(
            uvicorn.Config(
                with_request_ids(partial(_refusing_when_stopped, app)),
                interface="asgi3",
                http=partial(Connection, router.buffers),  # type: ignore[arg-type]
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
        self.config.ssl, self._address = ssl_context(options), (options.host, options.http_port)

    def start(self) -> None:
        """The port is shared, like gRPC's, since two routers overlap in an upgrade."""
        host, port = self._address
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


async def _refusing_when_stopped(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """uvicorn cancels what outlasts the grace period, and would answer with a plain-text 500."""
    started = False

    def noting(message: Message) -> Awaitable[None]:
        nonlocal started
        started = True
        return send(message)

    try:
        await app(scope, receive, noting)
    except asyncio.CancelledError:
        if started:
            raise
        refusal = error_response(Unavailable("the router is stopping"), scope["path"])
        await refusal(scope, receive, send)
