"""The blocking client."""

from collections.abc import Generator
from os import PathLike
from typing import Any, Self, Unpack

import grpc

from volery.client import results
from volery.client.errors import as_volery_error
from volery.client.requests import (
    CHANNEL_OPTIONS,
    Messages,
    Options,
    Prompt,
    catalogue_pieces,
    chat_request,
    metadata,
    prompt_request,
    run_request,
)
from volery.client.results import Catalogue, Completion, Status
from volery.protos import volery_pb2 as pb
from volery.protos.address import DEFAULT_ADDRESS
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.volery_pb2_grpc import VoleryStub


class Client:
    """A connection to a router. Threads may share one. A failed call raises VoleryError."""

    def __init__(self, address: str = DEFAULT_ADDRESS, api_key: str | None = None) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = VoleryStub(self._channel)
        self._metadata = metadata(api_key)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continue a text or a list of token ids."""
        return self._unary(prompt_request(prompt, options), options.get("timeout"))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Completion:
        """Answer messages that each have a `role` and a `content`."""
        return self._unary(chat_request(messages, options), options.get("timeout"))

    def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """`generate`, piece by piece. Closing or dropping the iterator cancels the request."""
        return self._stream(prompt_request(prompt, options), options.get("timeout"))

    def stream_chat(
        self, messages: Messages, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """`chat`, piece by piece."""
        return self._stream(chat_request(messages, options), options.get("timeout"))

    def run(
        self, pipeline_name: str, *, timeout: float | None = None, **inputs: Any
    ) -> PipelineResult:
        """Returns a dict of the pipeline's outputs, which also has `timings` and `charge`.

        `bid`, `value`, `request_id` and `idempotency_key` may stand among the inputs.
        """
        request = run_request(pipeline_name, inputs)
        with as_volery_error():
            reply = self._stub.Run(request, timeout=timeout, metadata=self._metadata)
        return results.pipeline_result(reply)

    def replace_catalogue(
        self,
        pipeline_name: str,
        file: str | PathLike[str],
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        """Send a file, and return once every worker uses it. `catalogue` picks one of several."""
        pieces = catalogue_pieces(pipeline_name, file, catalogue)
        with as_volery_error():
            reply = self._stub.ReplaceCatalogue(pieces, timeout=timeout, metadata=self._metadata)
        return results.catalogue(reply)

    def status(self, *, timeout: float | None = None) -> Status:
        with as_volery_error():
            reply = self._stub.Status(pb.StatusRequest(), timeout=timeout, metadata=self._metadata)
        return results.status(reply)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(self, request: pb.GenerateRequest, timeout: float | None) -> Completion:
        with as_volery_error():
            reply = self._stub.Generate(request, timeout=timeout, metadata=self._metadata)
        return results.completion(reply)

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None
    ) -> Generator[Completion, None, None]:
        call = self._stub.GenerateStream(request, timeout=timeout, metadata=self._metadata)
        try:
            with as_volery_error():
                for reply in call:
                    yield from results.pieces(reply)
        finally:
            call.cancel()
