"""Errors in OpenAI's shape, or on its own routes in Anthropic's."""

import logging
import re
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException

from volery.protos.api import errors
from volery.router.limits.tracebacks import drop_tracebacks

logger = logging.getLogger(__name__)

Json = dict[str, Any]


class NotStored(errors.NotFound):
    def __init__(self, field: str, name: str) -> None:
        causes = "it was not stored, has been deleted or is no longer kept"
        super().__init__(f"{field}: {name[:100]!r} is not found; {causes}")


_KINDS: dict[type[Exception], tuple[int, str, str | None]] = {  # status, type and code
    errors.InvalidRequest: (400, "invalid_request_error", None),
    errors.Unauthenticated: (401, "authentication_error", "invalid_api_key"),
    NotStored: (404, "invalid_request_error", "response_not_found"),
    errors.NotFound: (404, "invalid_request_error", "model_not_found"),
    errors.TooSlow: (408, "invalid_request_error", None),
    errors.UsedUp: (429, "insufficient_quota", "insufficient_quota"),
    errors.Exhausted: (429, "rate_limit_error", "rate_limit_exceeded"),
    errors.GenerationFailed: (500, "server_error", None),
    errors.Unavailable: (503, "server_error", None),
}
_ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_TYPES = {  # by status; any other is an invalid request
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_response(error: Exception, path: str) -> Response:
    status, body = (describe_as_anthropic if path.startswith(_ANTHROPIC_PATH) else describe)(error)
    response = JSONResponse(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if status in (429, 503) and (wait_s := getattr(error, "retry_after_s", 1)):
        response.headers["retry-after"] = str(wait_s)
    if status == 408:
        response.headers["connection"] = "close"
    return response


def describe(error: Exception) -> tuple[int, Json]:
    """The status and the body. The error's way ends here."""
    if not isinstance(error, (HTTPException, *_KINDS)):
        logger.error("an HTTP request failed", exc_info=error)
        error = errors.GenerationFailed("the router failed; its log has the cause")
    drop_tracebacks(error)
    if isinstance(error, HTTPException):
        status, kind, code, message = error.status_code, "invalid_request_error", None, error.detail
    else:
        status, kind, code = next(x for kind, x in _KINDS.items() if isinstance(error, kind))
        message = str(error)
    param = None
    if isinstance(error, errors.InvalidRequest):
        param, code = error.field, "context_length_exceeded" if error.is_overflow else None
    message = message[: errors.MAX_MESSAGE]
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_as_anthropic(error: Exception) -> tuple[int, Json]:
    status, body = describe(error)
    message = body["error"]["message"]
    if body["error"]["code"] == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # the words at which its clients compact
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def as_invalid(error: ValidationError) -> errors.InvalidRequest:
    """Of a union's complaints, the one that got furthest. Its path also names types, which go."""
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=_progress)
    steps = list(filter(_is_key, problem["loc"]))
    if key := problem.get("ctx", {}).get("key"):
        steps.append(key)
    path = "".join(f"[{x}]" if isinstance(x, int) else f".{x[:100]}" for x in steps).lstrip(".")
    return errors.InvalidRequest(path or "body", problem["msg"])


def _progress(problem: ErrorDetails) -> tuple[int, bool]:
    depth = len(problem["loc"]) + ("key" in problem.get("ctx", {}))
    return depth, problem["type"] == "too_long"  # which says more than that it is no string


def _is_key(step: str | int) -> bool:
    return not re.search(r"^(str|int|bool|float|[A-Z]\w+)$|\[", str(step))
