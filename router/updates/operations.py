"""What an operator can do to a cluster's pipelines. Each raises InvalidRequest for a bad file."""

import asyncio
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeVar

from volery.common.hub import find_adapter, pin_model
from volery.common.pipelines.files import spec_of
from volery.protos.api.errors import InvalidRequest, NotFound, SetupError, Unavailable
from volery.protos.pipeline.messages import (
    MAX_PIPELINE_BYTES,
    CatalogueFile,
    CatalogueState,
    Definition,
    Stamps,
)
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.updates.changes import read_changes
from volery.router.updates.keeper import Keeper
from volery.router.updates.patches import Unstored
from volery.router.updates.store import NOTHING, Stored, StoredCatalogue

MAX_PIPELINES = 256

T = TypeVar("T")
ChangeKind = Literal["replace", "upsert", "delete", "reset"]


async def change_catalogue(
    keeper: Keeper, spec: PipelineSpec, name: str, kind: ChangeKind, file: CatalogueFile
) -> tuple[str, CatalogueState]:
    """`name` may be empty if the pipeline has just one. Returns its name and its new state."""
    names = list(spec.catalogues)
    if (name := names[0] if not name and len(names) == 1 else name) not in names:
        raise NotFound(
            f"catalogue: {spec.name} has {', '.join(names) or 'none'}, not {name!r:.100}"
        )
    file = file._replace(name=file.name[-255:].replace("\0", "") or "the file")
    base, unstored = StoredCatalogue(), Unstored()
    if kind == "replace":
        base = StoredCatalogue(file_name=file.name, blob=secrets.token_hex(16))
        unstored = Unstored(blobs={base.blob: file.content})
    elif kind != "reset":
        changes = await _read(partial(read_changes, spec.catalogues[name], file, kind == "delete"))
        unstored = Unstored(items={name: changes}, upserts=file if kind == "upsert" else None)

    def edit(stored: Stored) -> Stored:
        now = keeper.specs.get(spec.name)
        if not now or now.catalogues.get(name) != spec.catalogues[name]:
            raise Unavailable("the pipeline has just been replaced; try again")
        old = stored.catalogue(name)
        stamp = _stamp_after(old.stamps.last)
        if unstored.items:
            new = old._replace(stamps=Stamps(old.stamps.base, stamp))
        else:
            new = base._replace(stamps=Stamps(stamp, stamp))
        return stored._replace(catalogues={**stored.catalogues, name: new})

    state = await keeper.change(spec.name, edit, unstored)
    if not state or name not in state.catalogues:
        raise Unavailable("the change is stored, but no worker can serve the pipeline yet")
    return name, state.catalogues[name]


async def read_spec(file_name: str, text: str) -> PipelineSpec:
    def read() -> PipelineSpec:
        if len(text.encode()) > MAX_PIPELINE_BYTES:
            raise SetupError(f"{file_name} is over the limit of {MAX_PIPELINE_BYTES:,} bytes")
        return spec_of(Definition(file_name, text, {}))

    file_name = file_name[-1024:].replace("\0", "")
    return await _read(read)


async def read_definition(file_name: str, text: str) -> tuple[Definition, PipelineSpec]:
    def pin() -> Definition:
        on_the_hub = (x for x in spec.models() if x and not x.startswith(("/", "~")))
        pins = {x: pin_model(x) for x in on_the_hub}
        adapters = {getattr(node, "adapter", None) for node in spec.nodes.values()}
        pins |= {x: find_adapter(x)[1] for x in adapters if x and not x.startswith(("/", "~"))}
        return Definition(str(spec.file), text, pins)

    spec = await read_spec(file_name, text)
    return await _read(pin), spec


async def deploy(
    keeper: Keeper, definition: Definition, spec: PipelineSpec, files: bytearray
) -> None:
    blob = secrets.token_hex(16)
    if len({*keeper.specs, spec.name}) > MAX_PIPELINES:
        raise InvalidRequest("name", f"a model has {MAX_PIPELINES} pipelines at most")

    def edit(stored: Stored) -> Stored:
        return Stored(stored.catalogues, _stamp_after(stored.stamp), definition, blob)

    await keeper.change(spec.name, edit, Unstored(blobs={blob: files}))


async def remove(keeper: Keeper, name: str) -> None:
    """A pipeline of the same name in the settings comes back, with the catalogues' changes."""

    def edit(stored: Stored) -> Stored:
        if not stored.definition:
            raise NotFound(f"pipeline: none called {name[:100]!r} has been deployed")
        return Stored(stored.catalogues) if name in keeper.own_specs else NOTHING

    await keeper.change(name, edit, Unstored())


async def _read(reading: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(reading)
    except SetupError as error:
        raise InvalidRequest("content", str(error)) from error


def _stamp_after(last: int) -> int:
    return max(time.time_ns(), last + 1)
