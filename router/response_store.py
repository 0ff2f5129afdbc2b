"""Keeps the replies of /v1/responses in the ledger's database, where every router finds them.

A tenant's records form a log. Each has its offset in that log, and those that fall too far behind
its end, or grow too old, are deleted. Two routers that write at once may use the same offsets, so
the bound can be passed by what they write in that moment.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

import sqlalchemy as sql

from volery.protos.api.errors import Unavailable
from volery.router.accounts.bank import PATIENCE_S
from volery.router.accounts.database import Database, DatabaseThread
from volery.router.accounts.schema import responses

logger = logging.getLogger(__name__)

KEPT_S = 30 * 86_400
_SWEEP_S = 3600

T = TypeVar("T")


class _Write(NamedTuple):
    tenant: str
    records: Mapping[str, bytes]
    committed: "asyncio.Future[bool]"


class ResponseStore:
    def __init__(self, database: Database, cluster: str, tenant_bytes: int) -> None:
        self._database = DatabaseThread(database, "response store")
        self._cluster, self.tenant_bytes = cluster, tenant_bytes
        self._writes: deque[_Write] = deque()
        self._has_writes = asyncio.Event()

    async def run(self) -> None:
        """Runs until it is cancelled. Writes that come during a commit share the next one."""
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_writes.wait(), _SWEEP_S)
                self._has_writes.clear()
                await self._commit_writes()
        finally:
            self._database.close()

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> bool:
        """Records by their ids. Returns whether they are kept: not if they are over the bound, nor
        while the database is away."""
        if sum(map(len, records.values())) > self.tenant_bytes:
            return False
        self._writes.append(write := _Write(tenant, records, asyncio.Future()))
        self._has_writes.set()
        try:
            return await asyncio.wait_for(write.committed, PATIENCE_S)
        except TimeoutError:
            return False
        finally:
            if write.committed.cancelled():
                with contextlib.suppress(ValueError):  # it is being written
                    self._writes.remove(write)

    async def get(self, tenant: str, record_id: str) -> bytes | None:
        """Raises Unavailable."""
        query = sql.select(responses.c.content).where(
            self._of(tenant), responses.c.id == record_id, responses.c.at > time.time() - KEPT_S
        )
        return await self._ask(lambda db: db.execute(query).scalar())

    async def delete(self, tenant: str, record_ids: Collection[str]) -> bool:
        """Returns whether any was there. Raises Unavailable."""
        chosen = responses.delete().where(self._of(tenant), responses.c.id.in_(record_ids))
        return await self._ask(lambda db: bool(db.execute(chosen).rowcount))

    async def _commit_writes(self) -> None:
        writes, self._writes, kept = self._writes, deque(), True
        try:
            await self._database.transact(lambda db: self._write(db, writes))
        except Unavailable as error:
            logger.warning("%d response(s) were not stored: %s", len(writes), error)
            kept = False
        for write in writes:
            if not write.committed.done():
                write.committed.set_result(kept)

    def _write(self, db: sql.Connection, writes: Collection[_Write]) -> None:
        now, ends, rows = time.time(), {x.tenant: 0 for x in writes}, []
        for tenant in ends:
            end = sql.select(responses.c.offset + sql.func.length(responses.c.content))
            last = end.where(self._of(tenant)).order_by(responses.c.offset.desc()).limit(1)
            ends[tenant] = db.execute(last).scalar() or 0
        for tenant, records, _ in writes:
            for record_id, content in records.items():
                key = {"cluster": self._cluster, "tenant": tenant, "id": record_id}
                rows.append(key | {"at": now, "offset": ends[tenant], "content": content})
                ends[tenant] += len(content)
        if rows:
            db.execute(responses.insert(), rows)
        for tenant, end_offset in ends.items():
            behind = responses.c.offset < end_offset - self.tenant_bytes
            db.execute(responses.delete().where(self._of(tenant), behind))
        db.execute(responses.delete().where(responses.c.at <= now - KEPT_S))

    def _of(self, tenant: str) -> sql.ColumnElement[bool]:
        return (responses.c.cluster == self._cluster) & (responses.c.tenant == tenant)

    async def _ask(self, action: Callable[[sql.Connection], T]) -> T:
        try:
            return await asyncio.wait_for(self._database.transact(action), PATIENCE_S)
        except TimeoutError:
            raise Unavailable("the store of responses does not answer") from None
