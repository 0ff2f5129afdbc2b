"""One version of a catalogue, ready to search. It never changes: a new version is a new object."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from volery.common.pipelines.catalogue import Rows
from volery.protos.api.errors import InvalidRequest
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.messages import CatalogueFile, CatalogueState
from volery.workers.pipelines.trie import Trie


class Index(NamedTuple):
    """A beam node's view of the rows. Each has its own, as tokenizers and endings differ."""

    trie: Trie
    tensors: dict[str, Tensor]  # on the device


@dataclass(eq=False)
class Catalogue:
    file: CatalogueFile  # kept for the router to pass to workers that start later
    rows: Rows
    indexes: dict[str, Index]  # by node

    def __post_init__(self) -> None:
        self.version = self.rows.version()
        self._first_rows: dict[str, int] = {}
        self._later_rows: dict[str, list[int]] = {}
        for row, item in enumerate(self.rows.items):
            if self._first_rows.setdefault(item, row) != row:
                self._later_rows.setdefault(item, []).append(row)

    @property
    def state(self) -> CatalogueState:
        return CatalogueState(self.version, len(self._first_rows), self.file.stamp)

    def rows_of(self, item: Text, source: str) -> list[int]:
        """Empty for an unknown item. `source` is the input that named it."""
        if not isinstance(item, str):
            raise InvalidRequest(source, "must name catalogue items by text, not by token ids")
        if (item := item.strip()) not in self._first_rows:
            return []
        return [self._first_rows[item], *self._later_rows.get(item, ())]
