"""Takes a router's catalogue files, and hands over the worker's, a piece at a time."""

import asyncio
from collections.abc import Mapping

from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.pipeline.messages import CatalogueFile, CatalogueState
from volery.protos.wire.frames import CATALOGUE_PIECE_BYTES, CatalogueCall
from volery.workers.host import usable_memory
from volery.workers.pipelines.pipeline import Pipeline

# The memory that reading and indexing a file take at their peak, with some to spare.
_BYTES_PER_BYTE, _BYTES_PER_LINE = 24, 400


class CatalogueCalls:
    """Of one router, which sends one file at a time."""

    def __init__(self, pipelines: Mapping[str, Pipeline]) -> None:
        self._pipelines = pipelines
        self._content, self._num_lines = bytearray(), 0

    async def answer(self, call: CatalogueCall) -> tuple[CatalogueState, CatalogueFile | None, int]:
        """The state of the worker's version, any piece that was asked for, and the whole size."""
        pipeline = self._pipelines[call.pipeline]
        if call.piece:
            await self._take(pipeline, call, call.piece)
        held = pipeline.catalogues[call.name]
        content = held.file.content[call.start : call.start + CATALOGUE_PIECE_BYTES]
        piece = None if call.piece else held.file._replace(content=content)
        return held.state, piece, len(held.file.content)

    async def _take(self, pipeline: Pipeline, call: CatalogueCall, piece: CatalogueFile) -> None:
        content, self._content = self._content if call.start else bytearray(), bytearray()
        self._num_lines *= bool(call.start)
        self._num_lines += max(piece.content.count(b"\n"), piece.content.count(b"\r"))
        _check_memory(_BYTES_PER_BYTE * call.size + _BYTES_PER_LINE * self._num_lines)
        content += piece.content
        if len(content) < call.size:
            self._content = content
            return
        try:
            file = piece._replace(content=content)
            new = await asyncio.to_thread(pipeline.read_catalogue, call.name, file)
        except SetupError as error:
            raise InvalidRequest("content", str(error)) from error
        if new.file.stamp >= pipeline.catalogues[call.name].file.stamp:  # two routers may race
            pipeline.swap(call.name, new)


def _check_memory(needed: int) -> None:
    if needed > (free := usable_memory().free_bytes):
        sizes = f"{needed >> 20:,} MiB to index, and a worker has {free >> 20:,} MiB"
        raise InvalidRequest("content", f"needs at least {sizes} of free memory")
