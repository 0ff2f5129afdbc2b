"""What the gRPC services share: a call's metadata, and errors as statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from volery.protos.api import errors
from volery.router.accounts.records import key_of

_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.TooSlow: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.GenerationFailed: grpc.StatusCode.INTERNAL,
}

Context = grpc.aio.ServicerContext[Any, Any]


def metadata(context: Context) -> dict[str, Any]:
    """Of a name that is repeated, the first value counts."""
    return dict(reversed(tuple(context.invocation_metadata() or ())))


def bearer_key(context: Context) -> str:
    return key_of(metadata(context).get("authorization", ""))


@asynccontextmanager
async def as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_CODES) as error:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        if isinstance(error, errors.Exhausted) and error.retry_after_s:
            context.set_trailing_metadata([("retry-after", str(error.retry_after_s))])
        await context.abort(code, str(error)[: errors.MAX_MESSAGE])
