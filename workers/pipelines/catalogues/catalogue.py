"""One version of a catalogue, ready to search, and how versions are made."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from xxhash import xxh3_128

from volery.common.pipelines.catalogue import Rows, parse_catalogue
from volery.common.userfiles import read_bytes
from volery.protos.pipeline.messages import CatalogueFile, CatalogueState, Stamps
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.pipelines.catalogues.disk_cache import cached_arrays
from volery.workers.pipelines.catalogues.table import Arrays, Table, pack, unpack
from volery.workers.pipelines.catalogues.trie import Trie
from volery.workers.pipelines.catalogues.vectors import Vectors

Index = Trie | Vectors


@dataclass(frozen=True, eq=False)
class Catalogue:
    table: Table
    indexes: dict[str, Any]  # each search's own Index of the rows, by node
    file_version: str
    is_replacement: bool
    stamps: Stamps

    @property
    def version(self) -> str:
        if self.stamps.last == self.stamps.base:
            return self.file_version
        return hashlib.sha256(f"{self.file_version} {self.stamps.last}".encode()).hexdigest()[:12]

    @property
    def state(self) -> CatalogueState:
        own_file = "" if self.is_replacement else self.file_version
        return CatalogueState(self.version, self.table.num_items, self.stamps, own_file)


class Indexer(Protocol):
    """A node that needs an index. Its methods may run on any thread, and raise SetupError."""

    @property
    def index_key(self) -> object:
        """All that its arrays depend on apart from the rows, or None if that is not known."""

    def index_arrays(self, rows: Rows) -> Arrays: ...

    def open_index(self, arrays: Arrays) -> Index: ...


class CatalogueReader:
    """Makes the versions of one of a pipeline's catalogues, on any thread. Raises SetupError."""

    def __init__(
        self, spec: PipelineSpec, name: str, indexers: Mapping[str, Indexer], device: torch.device
    ) -> None:
        self._spec, self._declared = spec, spec.catalogues[name]
        self._name, self._indexers, self._device = name, indexers, device

    def read(self, replacement: CatalogueFile | None = None) -> Catalogue:
        """By default, the pipeline's own file."""
        spec, declared, path = self._spec, self._declared, self._spec.beside(self._declared.file)
        file = replacement or CatalogueFile(str(path), read_bytes(path))
        apart = {} if replacement else {x: spec.beside(y) for x, y in declared.vector_files.items()}
        rows = cache(partial(parse_catalogue, declared, *file, apart))
        source = xxh3_128(file.content)
        identities = [_identity(x, is_copy=bool(spec.copies)) for x in apart.values()]
        source.update(repr([Path(file.name).suffix, *identities]).encode())

        def cached(key: object, make: Callable[[Rows], Arrays]) -> Arrays:
            if key is None:
                return make(rows())
            purpose = spec.name, self._name, declared, key
            return cached_arrays(purpose, source.hexdigest(), lambda: make(rows()))

        arrays = cached("table", lambda x: Table.arrays_of(x) | {"(version)": pack(x.version())})
        return Catalogue(
            table=Table.of(arrays, declared.fields, self._device),
            indexes={
                name: node.open_index(cached(node.index_key, node.index_arrays))
                for name, node in self._indexers.items()
            },
            file_version=unpack(arrays["(version)"]),
            is_replacement=bool(replacement),
            stamps=Stamps(),
        )

    def change(
        self, old: Catalogue, upserts: CatalogueFile | None, deleted: Sequence[str], stamps: Stamps
    ) -> Catalogue:
        """An item that is upserted loses all of its old rows, and goes to the end."""
        if not (upserts or deleted):
            return replace(old, stamps=stamps)
        rows = parse_catalogue(self._declared, *upserts, last_wins=True) if upserts else None
        keep = old.table.without([*deleted, *(rows.items if rows else ())])
        added = (
            Table.of(Table.arrays_of(rows), self._declared.fields, self._device) if rows else None
        )
        table, indexes = old.table.changed(keep, added), {}
        for name, node in self._indexers.items():
            more = node.open_index(node.index_arrays(rows)) if rows else None
            indexes[name] = old.indexes[name].changed(keep, more)
        return replace(old, table=table, indexes=indexes, stamps=stamps)


def _identity(file: Path, is_copy: bool) -> object:
    """Reading gigabytes of vectors for a digest would take as long as the rest of a load. But a
    deployed file is small, and each load has a new copy of it."""
    if is_copy:
        return xxh3_128(file.read_bytes()).hexdigest()
    stat = file.exists() and file.stat()
    return stat and (str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
