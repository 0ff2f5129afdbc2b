"""One request on its way through a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from volery.protos.api.request import Precedence
from volery.workers.pipelines.catalogues.catalogue import Catalogue


@dataclass(eq=False)
class Job:
    id: str
    pipeline: Any  # the Pipeline that has prepared it, which may have been replaced since
    values: dict[str, Any]  # by reference: the inputs, and what the nodes have given so far
    catalogues: Mapping[str, Catalogue]  # the versions that it sees, from start to end
    notes: dict[str, Any] = field(default_factory=dict)  # by node: what `prepare` worked out
    seconds: dict[str, float] = field(default_factory=dict)  # by node
    ends: dict[str, float] = field(default_factory=dict)  # of each node, by time.perf_counter
    tokens: int = 0  # that its models have taken in
    ordered: bool = False  # no later job may start before it
    precedence: Precedence = field(default_factory=Precedence)
    error: Exception | None = None

    def entries(self, ref: str, is_list: bool) -> list[Any]:
        """A value as a list, of one entry if it is single."""
        return self.values[ref] if is_list else [self.values[ref]]

    def give(self, ref: str, entries: list[Any], is_list: bool) -> None:
        self.values[ref] = entries if is_list else entries[0]
