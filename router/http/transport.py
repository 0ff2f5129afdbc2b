"""What all the routes share: the key, the body's size and JSON, errors, and sending an answer."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from volery.protos import errors
from volery.router.accounts.records import key_of
from volery.router.core import MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_KINDS: dict[type[Exception], tuple[int, str, str | None]] = {  # status, type and code
    errors.InvalidRequest: (400, "invalid_request_error", None),
    errors.Unauthenticated: (401, "authentication_error", "invalid_api_key"),
    errors.NotFound: (404, "invalid_request_error", "model_not_found"),
    errors.Exhausted: (429, "rate_limit_error", "rate_limit_exceeded"),
    errors.GenerationFailed: (500, "server_error", None),
    errors.Unavailable: (503, "server_error", None),
}
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def api_key(request: Request) -> str:
    return key_of(request.headers.get("authorization", ""))


def json_response(value: object, status: int = 200) -> Response:
    return Response(orjson.dumps(value), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    status, body = _describe(error)
    response = json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if status in (429, 503):
        response.headers["retry-after"] = str(getattr(error, "retry_after_s", 1))
    return response


class GuardedRoute(APIRoute):
    """It checks the key before it reads the body. orjson refuses what Python's parser lets through
    and no tokenizer takes: NaN, and halves of surrogate pairs."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                request.app.state.bank.authenticate(api_key(request))
                if request.method == "POST":
                    request._body = await _read(request)
                    request._json = _parse(request)
                return await handle(request)
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                return error_response(error)

        return guarded


class Answer(Response):
    """Work that stops when its client hangs up."""

    def __init__(self, work: Callable[[Send], Awaitable[None]]) -> None:
        self._work, self.background = work, None

    @classmethod
    def whole(cls, make: Callable[[], Awaitable[Json]]) -> "Answer":
        async def work(send: Send) -> None:
            try:
                response = json_response(await make())
            except Exception as error:
                response = error_response(error)
            await _send_whole(response, send)

        return cls(work)

    @classmethod
    def events(cls, batches: AsyncGenerator[list[Json], None]) -> "Answer":
        """The status waits for the first events, so any error before them is an HTTP error."""

        async def work(send: Send) -> None:
            started, last = False, []
            try:
                async with aclosing(batches):
                    async for events in batches:
                        if not started:
                            await _start(send, 200, _EVENT_HEADERS)
                            started = True
                        await _write(send, _as_events(events), more=True)
            except Exception as error:
                if not started:
                    await _send_whole(error_response(error), send)
                    return
                last.append(_describe(error)[1])
            await _write(send, _as_events(last) + b"data: [DONE]\n\n", more=False)

        return cls(work)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._work(send))
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so this is all it gets
        hang_up.add_done_callback(lambda _: work.cancel())
        try:
            await asyncio.wait([work])
        finally:
            hang_up.cancel()


async def _read(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is over {MAX_REQUEST_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    return bytes(body)


def _parse(request: Request) -> Any:
    """Any web page can make a browser post to loopback, but not with this content type."""
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "the Content-Type must be application/json")
    try:
        return orjson.loads(request._body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None


def _describe(error: Exception) -> tuple[int, Json]:
    if isinstance(error, RequestValidationError):
        error = _as_invalid(error)
    elif not isinstance(error, (HTTPException, *_KINDS)):
        logger.error("an HTTP request failed", exc_info=error)
        error = errors.GenerationFailed("the router failed; its log has the cause")
    if isinstance(error, HTTPException):
        status, kind, code, message = error.status_code, "invalid_request_error", None, error.detail
    else:
        (status, kind, code), message = (
            next(x for kind, x in _KINDS.items() if isinstance(error, kind)),
            str(error),
        )
    param = error.field if isinstance(error, errors.InvalidRequest) else None
    message = message[: errors.MAX_MESSAGE]
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_invalid(error: RequestValidationError) -> errors.InvalidRequest:
    """Of a union's complaints, the one that got furthest. Its path also names types, which go."""
    problem = max(error.errors(), key=lambda x: len(x["loc"]))
    *steps, last = problem["loc"][1:] or ["body"]
    unknown = problem["type"] == "extra_forbidden"
    steps = [x for x in [*steps, last] if (unknown and x is last) or _is_key(x)]
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x[:100]}" for x in steps).lstrip(".")
    return errors.InvalidRequest(path, "is not supported" if unknown else problem["msg"])


def _is_key(step: str | int) -> bool:
    return not re.search(r"^(str|int|bool|float|[A-Z]\w+)$|\[", str(step))


def _as_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(event) for event in events])


async def _send_whole(response: Response, send: Send) -> None:
    await _start(send, response.status_code, response.raw_headers)
    await _write(send, bytes(response.body), more=False)


async def _start(send: Send, status: int, headers: list[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def _write(send: Send, body: bytes, more: bool) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})
