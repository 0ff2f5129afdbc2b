"""What happens before any route's own code: the key is checked, and the body is read, counted and
validated."""

import secrets
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from volery.protos.api.errors import InvalidRequest
from volery.router.accounts.billing import MAX_LABEL_CHARACTERS, Caller
from volery.router.accounts.records import key_of
from volery.router.api.http.bodies import Bidding, Body
from volery.router.api.http.errors import error_response
from volery.router.core import Router
from volery.router.limits.sizes import MAX_REQUEST_BYTES
from volery.router.limits.transfers import Transfers

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_CREDITS_PER_PRIORITY = 0.001


def api_key(request: Request) -> str:
    """A bearer token, or Anthropic's header."""
    return key_of(request.headers.get("authorization", "")) or request.headers.get("x-api-key", "")


def caller_of(request: Request, body: Bidding, reply_id: str = "") -> Caller:
    """A bid, a value or a priority in the body overrides both headers.

    A request that its client has not named is known by its reply's id, if that has one.
    """
    request.state.id = request.headers.get("x-request-id") or reply_id or request.state.id
    bid, value = body.bid, body.value
    if body.priority and (bid, value) == (None, None):
        bid = max(-body.priority, 0) * _CREDITS_PER_PRIORITY
    if bid is None and value is None:
        bid, value = _amount(request, "X-Volery-Bid"), _amount(request, "X-Volery-Value")
    return Caller(
        api_key(request),
        bid=bid,
        value=value,
        request_id=request.state.id,
        idempotency_key=request.headers.get("idempotency-key", ""),
        background=body.priority > 0,
        traceparent=request.headers.get("traceparent", ""),
        tracestate=request.headers.get("tracestate", ""),
    )


def _amount(request: Request, header: str) -> float | None:
    try:
        return float(request.headers[header]) if header in request.headers else None
    except ValueError:
        raise InvalidRequest(header, "must be a number") from None


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Every reply names its request as the log and the statement do, in `request.state.id`."""

    async def naming(scope: Scope, receive: Receive, send: Send) -> None:
        state, given = scope["state"], Headers(scope=scope).get("x-request-id")
        state["id"] = given or f"req-{secrets.token_hex(12)}"

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                name = state["id"][:MAX_LABEL_CHARACTERS].encode("latin-1")
                # Anthropic's clients read the second.
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", name),
                    (b"request-id", name),
                ]
            await send(message)

        await app(scope, receive, send_named)

    return naming


class GuardedRoute(APIRoute):
    """FastAPI is handed a body that is already a model. `request.state.size` has its bytes."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope["state"]["lifetime"]:  # it outlasts the answer
            await super().handle(scope, receive, send)

    def admit(self, router: Router, key: str) -> str:
        """Returns the tenant."""
        return router.tenant(key)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model: Any = self.body_field and self.body_field.field_info.annotation

        async def guarded(request: Request) -> Response:
            router: Router = request.app.state.router
            try:
                tenant = self.admit(router, api_key(request))
                if model:
                    request._json = await _body(request, model, router, tenant)
                    request._body = b"{}"  # FastAPI looks at it only to see that there is one
                return await handle(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return error_response(error, request.scope["path"])

        return guarded


async def _body(request: Request, model: type[Body], router: Router, tenant: str) -> Body:
    """Any web page can make a browser post to loopback, but not with JSON's content type."""
    buffers, text = router.buffers, await _read(request, router.buffers.requests)
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "the Content-Type must be application/json")
    request.state.size = size = len(text)
    try:
        given = await buffers.parse(
            size,
            lambda nodes: nodes.add_json(text),
            lambda nodes: nodes.parse_json(text),
            tenant,
            request.state.lifetime,
        )
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    return await buffers.offload.run(size, partial(model.validated, given))


async def _read(request: Request, transfers: Transfers) -> bytes:
    too_large = HTTPException(413, f"the body is over {MAX_REQUEST_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async with transfers.waiting() as transfer:
        async for part in request.stream():
            body += part
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large
            transfers.progress(transfer, len(body))
    return bytes(body).removeprefix(_BYTE_ORDER_MARK)
