"""What passes between a pipeline and its callers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from volery.protos.api.money import Charge

MAX_UPLOAD_BYTES = 512 << 20  # of a catalogue that is sent, or of a pipeline's files together
MAX_PIPELINE_BYTES = 1 << 20


class PipelineResult(dict[str, Any]):
    """A pipeline's outputs by name, with a few facts about the run as attributes."""

    def __init__(
        self,
        outputs: Mapping[str, Any],
        *,
        timings: Mapping[str, float],
        catalogues: Mapping[str, str],
        tokens: int = 0,
        worker: str = "",
        charge: Charge | None = None,
    ) -> None:
        super().__init__(outputs)
        self.timings = dict(timings)  # seconds by node; requests that share a run share its time
        self.catalogues = dict(catalogues)  # the version of each that the request saw
        self.tokens = tokens  # that its models took in
        self.worker = worker
        self.charge = charge


class CatalogueFile(NamedTuple):
    name: str  # its ending gives the format
    content: bytes | bytearray


class Stamps(NamedTuple):
    """Which of a catalogue's stored changes are meant. A later one has a larger stamp."""

    base: int = 0  # of the last replacement or reset
    last: int = 0  # of the last change of any kind


class CatalogueState(NamedTuple):
    version: str
    items: int
    stamps: Stamps = Stamps()
    own_file: str = ""  # the version of the pipeline's file, unless a replacement hides that

    @property
    def source(self) -> str:
        changed = self.stamps.last > self.stamps.base
        return ("file" if self.own_file else "replacement") + " with changes" * changed


class BuildState(NamedTuple):
    """How far a replica is on its way to the compiled form. The C++ runtime is one of the parts."""

    phase: str = "off"  # or "building", "verifying", "done" or "failed"
    built: int = 0
    total: int = 0
    problem: str = ""


class PipelineState(NamedTuple):
    """A worker's replica of a pipeline."""

    form: str  # "compiled" or "eager"
    peak_bytes: int
    catalogues: dict[str, CatalogueState]
    build: BuildState = BuildState()
    stamp: int = 0  # of its deployment; 0 if the cluster's settings name it

    @classmethod
    def of(cls, form: str, peak: int, catalogues: Any, build: Any, stamp: int) -> "PipelineState":
        """From the plain lists of a frame."""
        states = {
            name: CatalogueState(version, items, Stamps(*stamps), own_file)
            for name, (version, items, stamps, own_file) in catalogues.items()
        }
        return cls(form, peak, states, BuildState(*build), stamp)


class Definition(NamedTuple):
    """A deployed pipeline. The files that it names go with it, as the upload `files`."""

    file: str  # the path that it was read from
    text: str
    pins: dict[str, str]  # of its models


class CataloguePatch(NamedTuple):
    """Takes a catalogue to `stamps`.

    Its contents are the uploads NAME/file, NAME/upserts and NAME/deletes, a msgpack list.
    """

    stamps: Stamps
    after: Stamps | None  # what the worker must hold; with None, it starts from a file
    file_name: str = ""  # of that file, if it is a replacement
    upserts_name: str = ""  # of the file of items that follow, if there are any


class Patch(NamedTuple):
    """Takes a worker's replica of a pipeline to what is stored."""

    pipeline: str
    catalogues: dict[str, CataloguePatch]
    stamp: int  # if the replica has another, the pipeline is loaded anew
    definition: Definition | None = None  # from this, or else from the worker's settings

    @classmethod
    def of(cls, pipeline: str, catalogues: Any, stamp: int, definition: Any) -> "Patch":
        """From the plain lists of a frame."""
        patches = {
            name: CataloguePatch(Stamps(*stamps), after and Stamps(*after), *names)
            for name, (stamps, after, *names) in catalogues.items()
        }
        return cls(pipeline, patches, stamp, definition and Definition(*definition))
