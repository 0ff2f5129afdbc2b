"""Changes a worker's pipelines and catalogues, by the steps that UpdateCall describes."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgpack

from volery.protos.api.errors import InvalidRequest, SetupError, Unavailable
from volery.protos.pipeline.messages import CatalogueFile, CataloguePatch, Patch, PipelineState
from volery.protos.wire.frames import UpdateCall
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.pipeline import Pipeline
from volery.workers.serving.pipeline_loader import check_room
from volery.workers.serving.replica import Replica

MAX_STAGING_S = 1800  # every other change waits meanwhile

Uploads = Mapping[str, bytearray]


class _Staged(NamedTuple):
    name: str
    found: Pipeline | None  # this and its catalogues are what the change was made from
    found_catalogues: object
    pipeline: Pipeline | None  # None removes it
    catalogues: dict[str, Catalogue]


class Updates:
    """Of one router."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._uploads: dict[str, bytearray] = defaultdict(bytearray)
        self._staging: asyncio.Future[_Staged] | None = None

    async def answer(self, call: UpdateCall) -> dict[str, PipelineState] | None:
        try:
            match call.action:
                case "upload":
                    name, piece, size = call.arguments
                    check_room(size)
                    self._uploads[name] += piece
                case "stage":
                    uploads, self._uploads = self._uploads, defaultdict(bytearray)
                    await self._stage_aside(Patch.of(*call.arguments), uploads)
                case "commit":
                    self._commit()
                    return self._replica.pipeline_states()
                case _:
                    self.discard()
        except SetupError as error:
            raise InvalidRequest("content", str(error)) from error
        return None

    def discard(self) -> None:
        staging, self._staging = self._staging, None
        self._uploads.clear()
        if staging:
            staging.add_done_callback(_stop_new_build)

    async def _stage_aside(self, patch: Patch, uploads: Uploads) -> None:
        # A thread that stays would keep its OpenMP team, and slow the engine's.
        thread = ThreadPoolExecutor(1, "update")
        self._staging = staging = asyncio.wrap_future(thread.submit(self._stage, patch, uploads))
        thread.shutdown(wait=False)
        await asyncio.wait([staging], timeout=MAX_STAGING_S)
        if not staging.done():
            self.discard()
            raise SetupError(f"took over {MAX_STAGING_S} s to load")
        if error := staging.exception():
            self._staging = None
            raise error

    def _stage(self, patch: Patch, uploads: Uploads) -> _Staged:
        pipeline = found = self._replica.pipelines.get(patch.pipeline)
        found_catalogues = found and found.catalogues
        if not (loader := self._replica.loader):
            raise SetupError("pipelines are not split over devices, and this has tensor_parallel")
        if not found or found.stamp != patch.stamp:
            pipeline = loader.load(patch, uploads["files"])
        catalogues = {
            name: _patched(pipeline, name, change, uploads, is_new=pipeline is not found)
            for name, change in patch.catalogues.items()
            if pipeline and name in pipeline.catalogues
        }
        if pipeline and pipeline is not found:
            loader.start_build(pipeline)
        return _Staged(patch.pipeline, found, found_catalogues, pipeline, catalogues)

    def _commit(self) -> None:
        """Requests that are already prepared end on the pipeline and versions that they have."""
        pipelines, staged = self._replica.pipelines, self._staging and self._staging.result()
        found = staged and pipelines.get(staged.name)
        if (
            not staged
            or found is not staged.found
            or (found and found.catalogues) is not staged.found_catalogues
        ):
            raise Unavailable("another router has changed the pipeline meanwhile")
        self._staging = None
        if staged.pipeline:
            for name, catalogue in staged.catalogues.items():
                staged.pipeline.swap(name, catalogue)
            pipelines[staged.name] = staged.pipeline
        else:
            pipelines.pop(staged.name, None)
        if staged.found and staged.found is not staged.pipeline:
            staged.found.forms.stop_build()


def _stop_new_build(staging: asyncio.Future[_Staged]) -> None:
    staged = None if staging.exception() else staging.result()
    if staged and staged.pipeline and staged.pipeline is not staged.found:
        staged.pipeline.forms.stop_build()


def _patched(
    pipeline: Pipeline, name: str, patch: CataloguePatch, uploads: Uploads, is_new: bool
) -> Catalogue:
    def uploaded(part: str, file_name: str) -> CatalogueFile | None:
        if not file_name:
            return None
        check_room(file := CatalogueFile(file_name, uploads[f"{name}/{part}"]))
        return file

    reader, catalogue = pipeline.readers[name], pipeline.catalogues[name]
    if patch.after is None and (patch.file_name or not is_new):
        catalogue = reader.read(uploaded("file", patch.file_name))
    elif patch.after not in (None, catalogue.stamps):
        raise Unavailable("another router has changed the catalogue meanwhile")
    deleted = msgpack.unpackb(uploads[f"{name}/deletes"])
    changed = reader.change(
        catalogue, uploaded("upserts", patch.upserts_name), deleted, patch.stamps
    )
    return pipeline.checked(name, changed)
