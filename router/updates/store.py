"""Keeps deployed pipelines and catalogues' changes in the ledger's database.

A change is one transaction. A file goes in beforehand, as a *blob* of pieces with a transaction
each, so that no charge waits for it. Nothing counts until a row names the blob.
"""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sql

from volery.protos.api.errors import Unavailable
from volery.protos.pipeline.messages import Definition, Stamps
from volery.router.accounts.database import Database
from volery.router.accounts.schema import blobs, catalogues, items, pipelines
from volery.router.updates.changes import ItemChange

_PIECE_BYTES = 4 << 20
_ROWS_AT_ONCE = 500
_ABANDONED_S = 3600  # a blob that nothing names after so long was left by a router that died
_WRITE_LOCK = 0x766F6C657280


class StoredCatalogue(NamedTuple):
    stamps: Stamps = Stamps()
    file_name: str = ""  # these two are a replacement's
    blob: str = ""


class Stored(NamedTuple):
    """All that is stored of one pipeline, apart from the contents of blobs and items."""

    catalogues: Mapping[str, StoredCatalogue]
    stamp: int = 0  # these three are a deployment's
    definition: Definition | None = None
    blob: str = ""

    def catalogue(self, name: str) -> StoredCatalogue:
        return self.catalogues.get(name, StoredCatalogue())

    def blobs(self) -> set[str]:
        return {self.blob, *(x.blob for x in self.catalogues.values())} - {""}


NOTHING = Stored({})


class Store:
    """Its calls block, and raise Unavailable. Use it from one thread at a time."""

    def __init__(self, database: Database, cluster: str) -> None:
        self.database, self._cluster = database, cluster

    def read(self) -> dict[str, Stored]:
        with self.database.transaction() as db:
            return self._read(db)

    def read_items(self, pipeline: str, catalogue: str, after: int) -> list[ItemChange]:
        """Those with a later stamp, oldest first."""
        query = sql.select(*(items.c[name] for name in ItemChange._fields))
        query = query.filter_by(cluster=self._cluster, pipeline=pipeline, catalogue=catalogue)
        with self.database.transaction() as db:
            rows = db.execute(query.where(items.c.stamp > after).order_by("stamp", "place"))
            return list(map(ItemChange._make, rows))

    def read_blob(self, blob: str) -> bytearray:
        """An empty piece ends it, so that one which is deleted meanwhile is not taken for whole."""
        content = bytearray()
        for number in itertools.count():
            with self.database.transaction() as db:
                piece = db.scalar(sql.select(blobs.c.content).filter_by(blob=blob, number=number))
            if piece is None:
                break
            if not piece:
                return content
            content += piece
        raise Unavailable("a stored file has just been replaced")

    def write_blob(self, blob: str, content: bytes | bytearray) -> None:
        for number, start in enumerate([*range(0, len(content), _PIECE_BYTES), len(content)]):
            row = {"blob": blob, "number": number, "at": time.time()}
            with self.database.transaction() as db:
                db.execute(blobs.insert(), row | {"content": content[start : start + _PIECE_BYTES]})

    def write(
        self,
        pipeline: str,
        before: Stored,
        after: Stored,
        changes: Mapping[str, Sequence[ItemChange]],
    ) -> None:
        """`changes` are by catalogue. A catalogue whose base has changed loses its earlier ones."""
        key = {"cluster": self._cluster, "pipeline": pipeline}
        with self.database.transaction() as db:
            if db.dialect.name == "postgresql":  # SQLite's transaction already keeps others out
                db.execute(sql.select(sql.func.pg_advisory_xact_lock(_WRITE_LOCK)))
            if self._read(db).get(pipeline, NOTHING) != before:
                raise Unavailable("another router has changed the pipeline meanwhile; try again")
            for table in (pipelines, catalogues):
                db.execute(table.delete().filter_by(**key))
            if after.definition:
                own = {"stamp": after.stamp, "definition": json.dumps(after.definition._asdict())}
                db.execute(pipelines.insert(), key | own | {"blob": after.blob})
            for name, ((base, last), file_name, blob) in after.catalogues.items():
                own = {"catalogue": name, "base_stamp": base, "last_stamp": last}
                db.execute(catalogues.insert(), key | own | {"file_name": file_name, "blob": blob})
            for name, old in before.catalogues.items():
                if (
                    name not in after.catalogues
                    or after.catalogue(name).stamps.base != old.stamps.base
                ):
                    db.execute(items.delete().filter_by(**key, catalogue=name))
            for name, changed in changes.items():
                _write_items(
                    db, key | {"catalogue": name}, after.catalogue(name).stamps.last, changed
                )
            named = sql.union(sql.select(pipelines.c.blob), sql.select(catalogues.c.blob))
            abandoned = (blobs.c.at < time.time() - _ABANDONED_S) & blobs.c.blob.not_in(named)
            unused = blobs.c.blob.in_(before.blobs() - after.blobs())
            db.execute(blobs.delete().where(unused | abandoned))

    def _read(self, db: sql.Connection) -> dict[str, Stored]:
        heads: dict[str, dict[str, StoredCatalogue]] = defaultdict(dict)
        for row in db.execute(catalogues.select().filter_by(cluster=self._cluster)):
            stamps = Stamps(row.base_stamp, row.last_stamp)
            heads[row.pipeline][row.catalogue] = StoredCatalogue(stamps, row.file_name, row.blob)
        found = {name: Stored(own) for name, own in heads.items()}
        for row in db.execute(pipelines.select().filter_by(cluster=self._cluster)):
            definition = Definition(**json.loads(row.definition))
            found[row.pipeline] = Stored(heads[row.pipeline], row.stamp, definition, row.blob)
        return found


def _write_items(
    db: sql.Connection, key: dict[str, str], stamp: int, changes: Sequence[ItemChange]
) -> None:
    for start in range(0, len(changes), _ROWS_AT_ONCE):
        part = changes[start : start + _ROWS_AT_ONCE]
        replaced = items.c.digest.in_([x.digest for x in part])
        db.execute(items.delete().filter_by(**key).where(replaced))
        rows = [key | x._asdict() | {"stamp": stamp, "place": i} for i, x in enumerate(part, start)]
        db.execute(items.insert(), rows)
