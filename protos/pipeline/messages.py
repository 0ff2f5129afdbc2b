"""What passes between a pipeline and its callers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from volery.protos.api.money import Charge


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
    stamp: int = 0  # orders replacements; 0 is the file that the pipeline names


class CatalogueState(NamedTuple):
    version: str
    items: int
    stamp: int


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
