"""Connects to the ledger's database: a SQLite file, or PostgreSQL by URL."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.pool import StaticPool

from volery.protos.api.errors import SetupError, Unavailable, first_line
from volery.router.accounts.schema import migrate

_WAIT_S = 5
_OPENING = threading.Lock()  # of two that turn a new file to WAL at once, one fails without waiting

T = TypeVar("T")


class Database:
    """Its calls block. Use it from one thread at a time."""

    def __init__(self, location: str) -> None:
        url = _parse(location)
        self.name = url.database if url.drivername == "sqlite" else _without_secrets(url)
        self._engine = _sqlite(url) if url.drivername == "sqlite" else _postgresql(url)
        self._migrated = False

    @contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        """Raises Unavailable if the database fails. At the commit, that leaves it in doubt."""
        try:
            if not self._migrated:
                with self._engine.begin() as db:
                    migrate(db)
                self._migrated = True
            with self._engine.begin() as db:
                yield db
        except sql.exc.DBAPIError as error:
            raise Unavailable(
                f"the ledger at {self.name}: {first_line(error.orig or error)}"
            ) from error

    def close(self) -> None:
        self._engine.dispose()


class DatabaseThread:
    """A database for the event loop, whose transactions take turns on a thread of their own."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._thread = database, ThreadPoolExecutor(1, name)

    async def transact(self, action: Callable[[sql.Connection], T]) -> T:
        """Raises Unavailable."""

        def run() -> T:
            with self._database.transaction() as db:
                return action(db)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def close(self) -> None:
        """It does not wait for the transactions that are under way."""
        self._thread.submit(self._database.close)
        self._thread.shutdown(wait=False)


def _parse(location: str) -> sql.URL:
    if "://" not in location:
        return sql.URL.create("sqlite", database=location)
    try:
        url = sql.make_url(location)
    except (sql.exc.ArgumentError, ValueError):
        raise SetupError("ledger is not a valid URL") from None  # it may hold a password
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite":
        raise SetupError(f"ledger must be a file or a postgresql:// URL, not {url.drivername}://")
    return url


def _without_secrets(url: sql.URL) -> str:
    return sql.URL.create(
        "postgresql", url.username, None, url.host, url.port, url.database
    ).render_as_string()


def _sqlite(url: sql.URL) -> sql.Engine:
    """Every transaction takes the write lock at once, as SQLite cannot lock a row."""
    arguments = {"isolation_level": None, "check_same_thread": False, "timeout": _WAIT_S}
    engine = sql.create_engine(url, connect_args=arguments, poolclass=StaticPool)

    def connected(connection: Any, _: object) -> None:
        with _OPENING:
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                connection.execute(f"PRAGMA {pragma}")

    sql.event.listen(engine, "connect", connected)
    sql.event.listen(engine, "begin", lambda db: db.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


def _postgresql(url: sql.URL) -> sql.Engine:
    """The limits keep a lost server, or another router that died with a lock, from holding it."""
    limits = {
        "connect_timeout": _WAIT_S,
        "tcp_user_timeout": 2000 * _WAIT_S,
        "keepalives_idle": _WAIT_S,
    }
    arguments = {name: value for name, value in limits.items() if name not in url.query}
    engine = sql.create_engine(url, connect_args=arguments, pool_size=1, pool_pre_ping=True)
    idle = f"SET LOCAL idle_in_transaction_session_timeout = '{2 * _WAIT_S}s'"
    sql.event.listen(engine, "begin", lambda db: db.exec_driver_sql(idle))
    return engine
