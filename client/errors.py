"""The one error that the client raises for a failed call."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc


class VoleryError(grpc.RpcError):
    """A call failed. Like any gRPC error, it has `code()` and `details()`."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)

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
        raise VoleryError(error.code(), error.details() or "") from None
