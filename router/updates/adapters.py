"""Keeps the names of the adapters that were loaded while serving, in the ledger's database.

An adapter's files stay where they are, as a model's do. Its digest shows if they have changed.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import sqlalchemy as sql

from volery.protos.api.errors import InvalidRequest, Unavailable
from volery.protos.api.request import MAX_ADAPTERS, Adapter
from volery.router.accounts.database import Database, DatabaseThread
from volery.router.accounts.schema import adapters
from volery.router.updates.keeper import REFRESH_S

T = TypeVar("T")


class NamedAdapter(NamedTuple):
    model: str  # the name of its base
    adapter: Adapter


class AdapterStore:
    """Its methods raise Unavailable."""

    def __init__(self, database: Database, cluster: str) -> None:
        self.stored: dict[str, NamedAdapter] = {}  # as the ledger last had them
        self._database, self._cluster = DatabaseThread(database, "adapter store"), cluster

    async def run(self) -> None:
        """Runs until it is cancelled."""
        try:
            while True:
                with contextlib.suppress(Unavailable):
                    await self.refresh()
                await asyncio.sleep(REFRESH_S)
        finally:
            self._database.close()

    async def refresh(self) -> None:
        await self._transact(lambda _: None)

    async def write(self, name: str, named: NamedAdapter) -> None:
        if len({*self.stored, name}) > MAX_ADAPTERS:
            raise InvalidRequest("lora_name", f"a cluster keeps {MAX_ADAPTERS:,} adapters at most")

        def write(db: sql.Connection) -> None:
            self._delete(db, name)
            row = {"cluster": self._cluster, "name": name, "model": named.model}
            db.execute(adapters.insert(), row | named.adapter._asdict())

        await self._transact(write)

    async def delete(self, name: str) -> bool:
        """Returns whether it was there."""
        return "\0" not in name and await self._transact(lambda db: self._delete(db, name))

    def _delete(self, db: sql.Connection, name: str) -> bool:
        chosen = adapters.delete().filter_by(cluster=self._cluster, name=name)
        return bool(db.execute(chosen).rowcount)

    async def _transact(self, action: Callable[[sql.Connection], T]) -> T:
        def run(db: sql.Connection) -> tuple[T, dict[str, NamedAdapter]]:
            result = action(db)
            rows = db.execute(adapters.select().filter_by(cluster=self._cluster))
            return result, {
                x.name: NamedAdapter(x.model, Adapter(x.source, x.digest)) for x in rows
            }

        result, self.stored = await self._database.transact(run)
        return result
