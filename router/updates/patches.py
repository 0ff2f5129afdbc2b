"""Works out what a worker lacks of what is stored, or is about to be, and sends it that."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import msgpack

from volery.protos.pipeline.messages import (
    CatalogueFile,
    CataloguePatch,
    Patch,
    PipelineState,
    Stamps,
)
from volery.protos.wire.frames import UPLOAD_PIECE_BYTES
from volery.router.fleet.link import WorkerLink
from volery.router.updates.changes import ItemChange
from volery.router.updates.store import Store, Stored

Content = bytes | bytearray


@dataclass(frozen=True)
class Unstored:
    """The contents of a change that is being made."""

    blobs: Mapping[str, Content] = field(default_factory=dict)
    items: Mapping[str, Sequence[ItemChange]] = field(default_factory=dict)  # by catalogue
    upserts: CatalogueFile | None = None  # those items as they came, whose lines a message names


class Target:
    """A state of one pipeline that workers are to reach. It reads each stored content once."""

    def __init__(
        self,
        name: str,
        stored: Stored,
        store: Store,
        run: Callable[[Callable[[], Any]], Awaitable[Any]],
        unstored: Unstored | None = None,
    ) -> None:
        """`run` calls a function on the store's thread."""
        self.name, self.stored = name, stored
        self._run, self._unstored = run, unstored or Unstored()
        self._blob, self._items = cache(store.read_blob), cache(partial(store.read_items, name))

    def patch_for(
        self,
        state: PipelineState | None,
        reread: Collection[str] = (),
        spared: Collection[str] = (),
    ) -> Patch | None:
        """None if it lacks nothing. The catalogues in `reread` start from their files anyway, and
        those in `spared` stay as they are, unless the whole pipeline is new."""
        stored = self.stored
        if (state.stamp if state else 0) != stored.stamp:
            anew = {
                x: CataloguePatch(y.stamps, None, y.file_name) for x, y in stored.catalogues.items()
            }
            return Patch(self.name, anew, stored.stamp, stored.definition)
        patches = {}
        for name, held in state.catalogues.items() if state else ():
            if name in spared:
                continue
            stamps, file_name, _ = stored.catalogue(name)
            if name in reread or held.stamps.base != stamps.base or held.stamps > stamps:
                patches[name] = CataloguePatch(stamps, None, file_name)
            elif held.stamps != stamps:
                patches[name] = CataloguePatch(stamps, held.stamps)
        return Patch(self.name, patches, stored.stamp) if patches else None

    async def stage(self, link: WorkerLink, patch: Patch) -> None:
        await link.update("discard")
        if patch.definition:
            await _upload(link, "files", await self._content(self.stored.blob))
        for name, own in patch.catalogues.items():
            if own.file_name:
                await _upload(
                    link, f"{name}/file", await self._content(self.stored.catalogue(name).blob)
                )
            upserts, deletes = await self._run(partial(self._changes, name, own.after, own.stamps))
            await _upload(link, f"{name}/deletes", deletes)
            if upserts.content:
                await _upload(link, f"{name}/upserts", upserts.content)
                patch.catalogues[name] = own._replace(upserts_name=upserts.name)
        await link.update("stage", *patch)

    async def _content(self, blob: str) -> Content:
        if blob in self._unstored.blobs:
            return self._unstored.blobs[blob]
        return await self._run(partial(self._blob, blob))

    def _changes(
        self, name: str, held: Stamps | None, wanted: Stamps
    ) -> tuple[CatalogueFile, bytes]:
        earlier = self._items(name, held.last if held else wanted.base)
        new = self._unstored.items.get(name, ())
        if new and self._unstored.upserts and not earlier:
            return self._unstored.upserts, msgpack.packb([])
        superseded = {x.digest for x in new}
        changes = [*(x for x in earlier if x.digest not in superseded), *new]
        upserts = b"".join(x.content for x in changes if not x.deleted)
        deletes = msgpack.packb([x.content.decode() for x in changes if x.deleted])
        return CatalogueFile(f"the stored upserts of {name}.jsonl", upserts), deletes


async def _upload(link: WorkerLink, name: str, content: Content) -> None:
    for start in range(0, len(content), UPLOAD_PIECE_BYTES):
        piece = content[start : start + UPLOAD_PIECE_BYTES]
        await link.update("upload", name, piece, len(content), size=len(piece))
