"""Reads a file of upserts or deletes into the form in which each item's last change is stored."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from volery.common.pipelines.catalogue import Rows, parse_catalogue
from volery.common.pipelines.records import extent_of
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.messages import CatalogueFile
from volery.protos.pipeline.schema import Catalogue

MAX_CHANGE_BYTES, MAX_CHANGE_LINES = 64 << 20, 100_000
_HEADER_LINES = 20


class ItemChange(NamedTuple):
    digest: str  # of the item's name
    deleted: bool
    content: bytes  # its rows as JSON Lines or, if it is deleted, its name


def read_changes(declared: Catalogue, file: CatalogueFile, deletes: bool) -> list[ItemChange]:
    """Raises SetupError. A file of deletes needs only the items' names."""
    lines, size = extent_of(file)
    if lines > MAX_CHANGE_LINES + _HEADER_LINES or size > MAX_CHANGE_BYTES:
        limits = f"{MAX_CHANGE_LINES:,} lines or {MAX_CHANGE_BYTES >> 20} MiB"
        raise SetupError(f"{file.name} is over {limits}; send it in parts, or as a replacement")
    if deletes:
        names = parse_catalogue(Catalogue(file=file.name, item=declared.item), *file).items
        return [ItemChange(_digest(name), True, name.encode()) for name in names]
    rows, written = parse_catalogue(declared, *file, last_wins=True), defaultdict(list)
    for name, record in zip(rows.items, _records(declared, rows), strict=True):
        written[name].append(orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n")
    return [ItemChange(_digest(name), False, b"".join(x)) for name, x in written.items()]


def _records(declared: Catalogue, rows: Rows) -> Iterator[dict[str, Any]]:
    columns: dict[str, Any] = rows.fields | rows.vectors
    if declared.semantic_id:
        columns.setdefault(declared.semantic_id, rows.semantic_ids)  # it may be a field too
    columns[declared.item] = rows.items
    return ({name: x[row] for name, x in columns.items()} for row in range(len(rows.items)))


def _digest(item: str) -> str:
    """A name may be longer than a database lets a key be."""
    return hashlib.sha256(item.encode()).hexdigest()[:32]
