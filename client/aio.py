"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import cached_property, partial
from typing import Any, Self

import grpc

from volery.client import requests, results, uploads
from volery.client.attempts import DEFAULT_RETRY_S, Attempts, StreamAttempts, countdown
from volery.client.connection import Tls, open_aio_channel
from volery.client.errors import VoleryError, as_volery_error
from volery.client.requests import Messages, Prompt
from volery.client.results import Catalogue, Completion, PipelineInfo, Status
from volery.protos import volery_pb2 as pb
from volery.protos.api.address import DEFAULT_ADDRESS
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.volery_pb2_grpc import VoleryStub


class AsyncClient:
    """`Client` for asyncio. It belongs to the event loop of its first call.

    Cancelling the task that awaits a call cancels the request.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        api_key: str | None = None,
        *,
        tls: Tls | None = None,
        retry_s: float = DEFAULT_RETRY_S,
    ) -> None:
        self._credentials, self._retry_s = tls.credentials() if tls else None, retry_s
        self._address = address
        self._metadata = requests.metadata(api_key)

    async def generate(self, prompt: Prompt, **options: Any) -> Completion:
        return await self._unary(requests.prompt_request(prompt, options), options.get("timeout"))

    async def chat(self, messages: Messages, **options: Any) -> Completion:
        return await self._unary(requests.chat_request(messages, options), options.get("timeout"))

    def stream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Completion, None]:
        return self._stream(requests.prompt_request(prompt, options), options.get("timeout"))

    def stream_chat(self, messages: Messages, **options: Any) -> AsyncGenerator[Completion, None]:
        return self._stream(requests.chat_request(messages, options), options.get("timeout"))

    async def run(
        self, pipeline_name: str, *, timeout: float | None = None, **inputs: Any
    ) -> PipelineResult:
        request = requests.run_request(pipeline_name, inputs)
        return results.pipeline_result(await self._call(self._stub.Run, request, timeout))

    async def replace_catalogue(
        self,
        pipeline_name: str,
        file: uploads.File,
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        pieces = partial(uploads.replacement, pipeline_name, file, catalogue)
        return results.catalogue(await self._send(self._stub.ReplaceCatalogue, pieces, timeout))

    async def upsert_items(
        self,
        pipeline_name: str,
        items: uploads.Items,
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        pieces = partial(uploads.change, pipeline_name, "UPSERT", items, catalogue)
        return results.catalogue(await self._send(self._stub.ChangeCatalogue, pieces, timeout))

    async def delete_items(
        self,
        pipeline_name: str,
        items: uploads.Items,
        *,
        catalogue: str | None = None,
        timeout: float | None = None,
    ) -> Catalogue:
        pieces = partial(uploads.change, pipeline_name, "DELETE", items, catalogue)
        return results.catalogue(await self._send(self._stub.ChangeCatalogue, pieces, timeout))

    async def reset_catalogue(
        self, pipeline_name: str, *, catalogue: str | None = None, timeout: float | None = None
    ) -> Catalogue:
        pieces = partial(uploads.change, pipeline_name, "RESET", [], catalogue)
        return results.catalogue(await self._send(self._stub.ChangeCatalogue, pieces, timeout))

    async def deploy(
        self, file: uploads.File, *, model: str | None = None, timeout: float | None = None
    ) -> PipelineInfo:
        pipeline, left = await asyncio.to_thread(uploads.pipeline_file, file), countdown(timeout)
        with as_volery_error():
            named = await self._stub.ListPipelineFiles(
                pipeline, timeout=left(), metadata=self._metadata
            )
        pieces = partial(uploads.deployment, pipeline, named.names, model)
        return results.pipeline(await self._send(self._stub.Deploy, pieces, left()))

    async def undeploy(self, pipeline_name: str, *, timeout: float | None = None) -> None:
        request = pb.UndeployRequest(pipeline=pipeline_name)
        with as_volery_error():
            await self._stub.Undeploy(request, timeout=timeout, metadata=self._metadata)

    async def status(self, *, timeout: float | None = None) -> Status:
        call = self._stub.Status(pb.StatusRequest(), timeout=timeout, metadata=self._metadata)
        with as_volery_error():
            return results.status(await call)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return open_aio_channel(self._address, self._credentials)

    @cached_property
    def _stub(self) -> VoleryStub:
        return VoleryStub(self._channel)

    async def _unary(self, request: pb.GenerateRequest, timeout_s: float | None) -> Completion:
        return results.completion(await self._call(self._stub.Generate, request, timeout_s))

    async def _send(self, method: Any, pieces: Callable[[], Any], timeout: float | None) -> Any:
        stream = await asyncio.to_thread(pieces)
        with as_volery_error():
            return await method(stream, timeout=timeout, metadata=self._metadata)

    async def _call(self, method: Any, request: Any, timeout_s: float | None) -> Any:
        attempts = Attempts(request, timeout_s, self._retry_s)
        while True:
            try:
                with as_volery_error():
                    return await method(request, timeout=attempts.timeout, metadata=self._metadata)
            except VoleryError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def _stream(
        self, request: pb.GenerateRequest, timeout_s: float | None
    ) -> AsyncGenerator[Completion, None]:
        attempts = StreamAttempts(request, timeout_s, self._retry_s)
        while True:
            call = self._stub.GenerateStream(
                request, timeout=attempts.timeout, metadata=self._metadata
            )
            try:
                with as_volery_error():
                    async for reply in call:
                        attempts.note(reply)
                        for piece in results.pieces(reply):
                            yield piece
                return
            except VoleryError as error:
                if attempts.ended:
                    return
                await asyncio.sleep(attempts.pause_after(error))
            finally:
                call.cancel()
