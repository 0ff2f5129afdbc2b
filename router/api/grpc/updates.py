"""The methods of volery.v1.Volery that change pipelines and catalogues."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import grpc

from volery.protos import volery_pb2 as pb
from volery.protos.api.errors import InvalidRequest, TooSlow
from volery.protos.pipeline.messages import MAX_UPLOAD_BYTES, CatalogueFile
from volery.router.api.grpc.calls import Context, as_status, bearer_key
from volery.router.core import Router
from volery.router.limits.buffers import SMALL_BYTES, WHOLE_REQUEST_S
from volery.router.observability.status import catalogue_status, pipeline_status
from volery.router.served_model import ServedModel
from volery.router.updates import operations

_KINDS: dict[int, operations.ChangeKind] = {
    pb.ChangeCatalogueRequest.UPSERT: "upsert",
    pb.ChangeCatalogueRequest.DELETE: "delete",
    pb.ChangeCatalogueRequest.RESET: "reset",
}


class UpdateMethods:
    def __init__(self, router: Router) -> None:
        self._router, self._buffers = router, router.buffers

    async def ReplaceCatalogue(
        self, parts: AsyncIterator[pb.ReplaceCatalogueRequest], context: Context
    ) -> pb.Catalogue:
        async with self._upload(parts, context, self._router.bank.open_to_all) as (first, content):
            return await self._change(first, "replace", content)

    async def ChangeCatalogue(
        self, parts: AsyncIterator[pb.ChangeCatalogueRequest], context: Context
    ) -> pb.Catalogue:
        async with self._upload(parts, context, self._router.bank.open_to_all) as (first, content):
            if first.kind not in _KINDS:
                raise InvalidRequest("kind", "must be UPSERT, DELETE or RESET")
            return await self._change(first, _KINDS[first.kind], content)

    async def Deploy(self, parts: AsyncIterator[pb.DeployRequest], context: Context) -> pb.Pipeline:
        """A pipeline can run code on the workers, so no cluster is open to this."""
        async with self._upload(parts, context, is_open=False) as (first, content):
            definition, spec = await operations.read_definition(first.file_name, first.text)
            self._router.models.check_pipeline_name(spec.name)
            model = self._holder_for(spec.name, first.model)
            await operations.deploy(model.keeper, definition, spec, content)
            await self._router.peers.announce("models")
            return pipeline_status(model, spec)

    async def ListPipelineFiles(
        self, request: pb.ListPipelineFilesRequest, context: Context
    ) -> pb.ListPipelineFilesResponse:
        async with as_status(context):
            self._router.bank.authenticate_admin(bearer_key(context))
            spec = await operations.read_spec(request.file_name, request.text)
        return pb.ListPipelineFilesResponse(names=spec.files())

    async def Undeploy(self, request: pb.UndeployRequest, context: Context) -> pb.UndeployResponse:
        async with as_status(context):
            self._router.bank.authenticate_admin(bearer_key(context))
            await operations.remove(self._holder_for(request.pipeline).keeper, request.pipeline)
            await self._router.peers.announce("models")
        return pb.UndeployResponse()

    def _holder_for(self, pipeline: str, name: str = "") -> ServedModel:
        """The model that is named, or else the one that has the pipeline, or else the first."""
        holder = self._router.models.holder_of(pipeline)
        chosen = holder if holder and not name else self._router.models.find(name)
        if holder and holder is not chosen:
            raise InvalidRequest("model", f"{pipeline} is on the workers of {holder.name}")
        return chosen

    async def _change(
        self, first: Any, kind: operations.ChangeKind, content: bytearray
    ) -> pb.Catalogue:
        model, spec = self._router.models.pipeline(first.pipeline)
        file = CatalogueFile(first.file_name, content)
        changed = await operations.change_catalogue(model.keeper, spec, first.catalogue, kind, file)
        return catalogue_status(*changed)

    @asynccontextmanager
    async def _upload(
        self, parts: AsyncIterator[Any], context: Context, is_open: bool
    ) -> AsyncIterator[tuple[Any, bytearray]]:
        """Gives the first part and the whole content. Unless it `is_open`, that takes the admin
        key, since a catalogue is every tenant's."""
        content = bytearray()
        with ExitStack() as held:
            async with as_status(context):
                if not is_open:
                    self._router.bank.authenticate_admin(bearer_key(context))
                try:
                    yield await self._receive(parts, content, context, held), content
                except Exception:
                    with suppress(BufferError):  # a reader of Parquet may still hold it
                        content.clear()  # the error's traceback would keep it
                    raise

    async def _receive(
        self, parts: AsyncIterator[Any], content: bytearray, context: Context, held: ExitStack
    ) -> Any:
        """Fills `content`, and returns the first part."""
        first, size, counted = None, 0, 0
        deadline = time.monotonic() + WHOLE_REQUEST_S
        async for part in parts:
            first = first or part
            size += len(piece := part.content)
            if max(size, first.size) > MAX_UPLOAD_BYTES:
                details = f"content: is over {MAX_UPLOAD_BYTES >> 20} MiB"
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
            if size > first.size:
                break
            if time.monotonic() > deadline:
                raise TooSlow(f"the file did not arrive within {WHOLE_REQUEST_S:g} s")
            if size > counted + SMALL_BYTES:
                held.enter_context(self._buffers.held.holding("", size - counted))
                counted = size
            content += piece
        if not first:
            raise InvalidRequest("request", "none was sent")
        if first.size != size:  # a client that is cut off looks like one that is done
            raise InvalidRequest("size", f"is {first.size}, and {size} bytes came")
        return first
