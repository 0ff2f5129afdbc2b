"""The one error that the client raises for a failed call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from volery.protos.api.errors import SetupError


class VoleryError(grpc.RpcError):
    """A call failed. Like any gRPC error, it has `code()` and `details()`."""

    def __init__(
        self, code: grpc.StatusCode, details: str, retry_after_s: float | None = None
    ) -> None:
        super().__init__(code, details)
        self.retry_after_s = retry_after_s  # the router's hint, if it is busy

    def code(self) -> grpc.StatusCode:
        return self.args[0]

    def details(self) -> str:
        return self.args[1]

    def __str__(self) -> str:
        return f"{self.code().name}: {self.details()}"


@contextmanager
def as_volery_error() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        hints = [float(value) for key, value in trailers if key == "retry-after"]
        raise VoleryError(error.code(), error.details() or "", *hints[:1]) from None


@contextmanager
def reaching(address: str) -> Iterator[None]:
    """Puts gRPC's account of a failed connection in plain words."""
    try:
        yield
    except VoleryError as error:
        if any(x in error.details().lower() for x in ("ssl", "tls", "handshake")):
            raise
        unreachable = any(x in error.details() for x in ("to connect", "resol", "lookup"))
        if error.code() == grpc.StatusCode.UNAVAILABLE and unreachable:
            raise SetupError(f"no cluster answers at {address}") from error
        raise
