"""The blocking client."""

import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Self

from volery.client import results, uploads
from volery.client.attempts import DEFAULT_RETRY_S, Attempts, StreamAttempts, countdown
from volery.client.connection import Tls, open_channel
from volery.client.errors import VoleryError, as_volery_error
from volery.client.requests import (
    Messages,
    Prompt,
    chat_request,
    metadata,
    prompt_request,
    run_request,
)
from volery.client.results import Catalogue, Completion, PipelineInfo, Status
from volery.protos import volery_pb2 as pb
from volery.protos.api.address import DEFAULT_ADDRESS
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.volery_pb2_grpc import VoleryStub


class Client:
    """A connection to a router. Threads may share one. A failed call raises VoleryError."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        api_key: str | None = None,
        *,
        tls: Tls | None = None,
        retry_s: float = DEFAULT_RETRY_S,
    ) -> None:
        """A generation or a run that gets UNAVAILABLE is tried again for `retry_s`. A stream goes
        on from its last token."""
        self._retry_s = retry_s
        self._channel = open_channel(address, tls)
        self._stub = VoleryStub(self._channel)
        self._metadata = metadata(api_key)

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a text or a list of token ids.

        The options are the fields of SamplingParams in volery.proto; `model`, `cache_salt`, `bid`,
        `value`, `request_id` and `idempotency_key`; and `timeout`, in seconds.
        """
        return self._unary(prompt_request(prompt, options), options.get("timeout"))

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answer messages that each have a `role` and a `content`."""
        return self._unary(chat_request(messages, options), options.get("timeout"))

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Completion, None, None]:
        """`generate`, piece by piece. Closing or dropping the iterator cancels the request."""
        return self._stream(prompt_request(prompt, options), options.get("timeout"))

    def stream_chat(self, messages: Messages, **options: Any) -> Generator[Completion, None, None]:
        """`chat`, piece by piece."""
        return self._stream(chat_request(messages, options), options.get("timeout"))

    def run(
        self, pipeline_name: str, *, timeout: float | None = None, **inputs: Any
    ) -> PipelineResult:
        """Returns a dict of the pipeline's outputs, which also has `timings` and `charge`.

        `bid`, `value`, `request_id` and `idempotency_key` may stand among the inputs.
        """
        request = run_request(pipeline_name, inputs)
        return results.pipeline_result(self._call(self._stub.Run, request, timeout))

    def replace_catalogue(
        self,
        pipeline_name: str,
        file: uploads.File,
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        """Send a file, and return once every worker uses it. `catalogue` picks one of several."""
        pieces = partial(uploads.replacement, pipeline_name, file, catalogue)
        return results.catalogue(self._send(self._stub.ReplaceCatalogue, pieces, timeout))

    def upsert_items(
        self,
        pipeline_name: str,
        items: uploads.Items,
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        """Add or overwrite whole items, given as a file's path or as a dict for each row."""
        pieces = partial(uploads.change, pipeline_name, "UPSERT", items, catalogue)
        return results.catalogue(self._send(self._stub.ChangeCatalogue, pieces, timeout))

    def delete_items(
        self,
        pipeline_name: str,
        items: uploads.Items,
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        """They are given as a file's path, or as a list of names. Unknown ones are ignored."""
        pieces = partial(uploads.change, pipeline_name, "DELETE", items, catalogue)
        return results.catalogue(self._send(self._stub.ChangeCatalogue, pieces, timeout))

    def reset_catalogue(
        self, pipeline_name: str, *, catalogue: str | None = None, timeout: float | None = None
    ) -> Catalogue:
        """Forget any replacement, upserts and deletes, and read the pipeline's file again."""
        pieces = partial(uploads.change, pipeline_name, "RESET", [], catalogue)
        return results.catalogue(self._send(self._stub.ChangeCatalogue, pieces, timeout))

    def deploy(
        self, file: uploads.File, *, model: str | None = None, timeout: float | None = None
    ) -> PipelineInfo:
        """Add or replace a pipeline, with the files that it names. It needs the admin key.

        `model` says whose workers run a new one, if not those of the cluster's first.
        """
        pipeline, left = uploads.pipeline_file(file), countdown(timeout)
        with as_volery_error():
            named = self._stub.ListPipelineFiles(pipeline, timeout=left(), metadata=self._metadata)
        pieces = partial(uploads.deployment, pipeline, named.names, model)
        return results.pipeline(self._send(self._stub.Deploy, pieces, left()))

    def undeploy(self, pipeline_name: str, *, timeout: float | None = None) -> None:
        request = pb.UndeployRequest(pipeline=pipeline_name)
        with as_volery_error():
            self._stub.Undeploy(request, timeout=timeout, metadata=self._metadata)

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
        return results.completion(self._call(self._stub.Generate, request, timeout))

    def _send(self, method: Any, pieces: Callable[[], Any], timeout: float | None) -> Any:
        stream = pieces()
        with as_volery_error():
            return method(stream, timeout=timeout, metadata=self._metadata)

    def _call(self, method: Any, request: Any, timeout: float | None) -> Any:
        attempts = Attempts(request, timeout, self._retry_s)
        while True:
            try:
                with as_volery_error():
                    return method(request, timeout=attempts.timeout, metadata=self._metadata)
            except VoleryError as error:
                time.sleep(attempts.pause_after(error))

    def _stream(
        self, request: pb.GenerateRequest, timeout: float | None
    ) -> Generator[Completion, None, None]:
        attempts = StreamAttempts(request, timeout, self._retry_s)
        while True:
            call = self._stub.GenerateStream(request, attempts.timeout, self._metadata)
            try:
                with as_volery_error():
                    for reply in call:
                        attempts.note(reply)
                        yield from results.pieces(reply)
                return
            except VoleryError as error:
                if attempts.ended:
                    return
                time.sleep(attempts.pause_after(error))
            finally:
                call.cancel()
