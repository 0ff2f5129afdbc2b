"""The ledger's tables, and the steps that bring an older ledger up to them.

To change a table: write a step that alters it, and append that to MIGRATIONS. A new ledger is made
from the tables as they stand. A released step is never edited, and so is written in SQL, with no
use of the tables below, which change.
"""

from collections.abc import Callable

import sqlalchemy as sql
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from volery.protos.api.errors import SetupError

_MIGRATION_LOCK = 0x766F6C657279  # any number, the same for all routers
_TABLES = sql.MetaData()


def _required(kind: type[sql.types.TypeEngine], *names: str) -> list[Column]:  # type: ignore[type-arg]
    return [Column(name, kind, nullable=False) for name in names]


class _Pico(sql.TypeDecorator[int]):
    """Kept as digits, since 64 bits of pico-credits end at nine million credits."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: int | None, dialect: sql.Dialect) -> str:
        return str(value)

    def process_result_value(self, value: str | None, dialect: sql.Dialect) -> int:
        return int(value or 0)


def _from_zero(kind: type[sql.types.TypeEngine], *names: str) -> list[Column]:  # type: ignore[type-arg]
    return [Column(name, kind, nullable=False, server_default="0") for name in names]


version = Table("volery_version", _TABLES, *_required(Integer, "version"))
tenants = Table(
    "volery_tenants",
    _TABLES,
    Column("name", Text, primary_key=True),
    *_required(BigInteger, "balance", "budget", "period_s", "default_bid"),
    *_required(BigInteger, "max_running", "tokens_per_minute"),
    *_required(Boolean, "isolated"),
    *_required(Double, "period_start"),
    *_from_zero(BigInteger, "quota", "requests_per_minute", "used_tokens"),
    *_from_zero(_Pico, "unpaid"),
    sql.CheckConstraint("balance >= 0"),
)
keys = Table(
    "volery_keys",
    _TABLES,
    Column("digest", Text, primary_key=True),
    Column("tenant", ForeignKey(tenants.c.name), nullable=False),
    *_required(Text, "id"),
    *_required(Boolean, "revoked"),
)
entries = Table(
    "volery_entries",
    _TABLES,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("tenant", ForeignKey(tenants.c.name), nullable=False),
    *_required(Double, "at"),
    *_required(BigInteger, "amount"),
    *_required(Text, "kind", "model", "label"),
    # These two are a charge's, until it is refunded. A day's entry for tokens has an `attempt` too.
    Column("attempt", Text, unique=True),
    Column("once", Text, unique=True),
    sql.Index("volery_entries_by_tenant", "tenant", "id"),
)
usage = Table(
    "volery_usage",
    _TABLES,
    Column("tenant", ForeignKey(tenants.c.name), primary_key=True),
    Column("model", Text, primary_key=True),
    Column("day", Text, primary_key=True),
    *_required(BigInteger, "requests", "prompt_tokens", "cached_tokens", "output_tokens"),
    Column("pipeline", Text, primary_key=True, server_default=""),
    *_from_zero(_Pico, "cost"),
)
# What the attempts with one idempotency key have paid for tokens, while more may follow.
receipts = Table(
    "volery_receipts",
    _TABLES,
    Column("once", Text, primary_key=True),
    *_required(Text, "tenant"),
    *_required(Double, "at"),
    *_required(Integer, "retries"),
    *_required(_Pico, "prompt_cost", "output_cost"),
    sql.Index("volery_receipts_by_age", "tenant", "at"),
)
prices = Table(
    "volery_prices",
    _TABLES,
    Column("model", Text, primary_key=True),
    Column("pipeline", Text, primary_key=True),
    *_required(BigInteger, "prompt", "output"),
    Column("cached", BigInteger),
)
# Each router's last batch of usage, so that one whose commit was in doubt can be sent again.
writers = Table(
    "volery_writers",
    _TABLES,
    Column("name", Text, primary_key=True),
    *_required(BigInteger, "batch"),
)


def _key(*names: str) -> list[Column[str]]:
    return [Column(name, Text, primary_key=True) for name in names]


# What router/updates/store.py keeps. `cluster` is the cluster's name, or CLUSTER/MODEL.
pipelines = Table(
    "volery_pipelines",
    _TABLES,
    *_key("cluster", "pipeline"),
    *_required(BigInteger, "stamp"),
    *_required(Text, "definition", "blob"),
)
catalogues = Table(
    "volery_catalogues",
    _TABLES,
    *_key("cluster", "pipeline", "catalogue"),
    *_required(BigInteger, "base_stamp", "last_stamp"),
    *_required(Text, "file_name", "blob"),  # both are empty unless it is replaced
)
items = Table(
    "volery_catalogue_items",
    _TABLES,
    *_key("cluster", "pipeline", "catalogue", "digest"),
    *_required(BigInteger, "stamp", "place"),
    *_required(Boolean, "deleted"),
    *_required(LargeBinary, "content"),
    sql.Index("volery_catalogue_items_by_stamp", "cluster", "pipeline", "catalogue", "stamp"),
)
blobs = Table(
    "volery_blobs",
    _TABLES,
    *_key("blob"),
    Column("number", Integer, primary_key=True, autoincrement=False),
    *_required(Double, "at"),
    *_required(LargeBinary, "content"),
)
adapters = Table(
    "volery_adapters",
    _TABLES,
    *_key("cluster", "name"),
    *_required(Text, "model", "source", "digest"),
)
# What router/response_store.py keeps.
responses = Table(
    "volery_responses",
    _TABLES,
    *_key("cluster", "tenant", "id"),
    *_required(Double, "at"),
    *_required(BigInteger, "offset"),  # how many bytes the tenant had ever stored before it
    *_required(LargeBinary, "content"),
    sql.Index("volery_responses_by_offset", "cluster", "tenant", "offset"),
    sql.Index("volery_responses_by_age", "at"),
)


def _step(*statements: str) -> Callable[[sql.Connection], None]:
    def run(db: sql.Connection) -> None:
        types = {"double": Double().compile(db.dialect), "bytes": LargeBinary().compile(db.dialect)}
        for statement in statements:
            db.exec_driver_sql(statement.format(**types))

    return run


_ADD_PIPELINES = _step(
    """CREATE TABLE volery_pipelines (
        cluster TEXT NOT NULL, pipeline TEXT NOT NULL, stamp BIGINT NOT NULL,
        definition TEXT NOT NULL, blob TEXT NOT NULL, PRIMARY KEY (cluster, pipeline))""",
    """CREATE TABLE volery_catalogues (
        cluster TEXT NOT NULL, pipeline TEXT NOT NULL, catalogue TEXT NOT NULL,
        base_stamp BIGINT NOT NULL, last_stamp BIGINT NOT NULL, file_name TEXT NOT NULL,
        blob TEXT NOT NULL, PRIMARY KEY (cluster, pipeline, catalogue))""",
    """CREATE TABLE volery_catalogue_items (
        cluster TEXT NOT NULL, pipeline TEXT NOT NULL, catalogue TEXT NOT NULL,
        digest TEXT NOT NULL, stamp BIGINT NOT NULL, place BIGINT NOT NULL,
        deleted BOOLEAN NOT NULL, content {bytes} NOT NULL,
        PRIMARY KEY (cluster, pipeline, catalogue, digest))""",
    """CREATE INDEX volery_catalogue_items_by_stamp
        ON volery_catalogue_items (cluster, pipeline, catalogue, stamp)""",
    """CREATE TABLE volery_blobs (
        blob TEXT NOT NULL, number INTEGER NOT NULL, at {double} NOT NULL,
        content {bytes} NOT NULL, PRIMARY KEY (blob, number))""",
)
_ADD_ADAPTERS = _step(
    """CREATE TABLE volery_adapters (
        cluster TEXT NOT NULL, name TEXT NOT NULL, model TEXT NOT NULL, source TEXT NOT NULL,
        digest TEXT NOT NULL, PRIMARY KEY (cluster, name))""",
)
_ADD_RESPONSES = _step(
    """CREATE TABLE volery_responses (
        cluster TEXT NOT NULL, tenant TEXT NOT NULL, id TEXT NOT NULL, at {double} NOT NULL,
        "offset" BIGINT NOT NULL, content {bytes} NOT NULL, PRIMARY KEY (cluster, tenant, id))""",
    'CREATE INDEX volery_responses_by_offset ON volery_responses (cluster, tenant, "offset")',
    "CREATE INDEX volery_responses_by_age ON volery_responses (at)",
)
_ADD_BILLS = _step(
    "ALTER TABLE volery_tenants ADD COLUMN quota BIGINT DEFAULT '0' NOT NULL",
    "ALTER TABLE volery_tenants ADD COLUMN requests_per_minute BIGINT DEFAULT '0' NOT NULL",
    "ALTER TABLE volery_tenants ADD COLUMN used_tokens BIGINT DEFAULT '0' NOT NULL",
    "ALTER TABLE volery_tenants ADD COLUMN unpaid TEXT DEFAULT '0' NOT NULL",
    # The pipeline joins the primary key, which SQLite cannot alter.
    """CREATE TABLE volery_usage_copy AS SELECT
        tenant, model, day, requests, prompt_tokens, cached_tokens, output_tokens
        FROM volery_usage""",
    "DROP TABLE volery_usage",
    """CREATE TABLE volery_usage (
        tenant TEXT NOT NULL, model TEXT NOT NULL, day TEXT NOT NULL, requests BIGINT NOT NULL,
        prompt_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL,
        pipeline TEXT DEFAULT '' NOT NULL, cost TEXT DEFAULT '0' NOT NULL,
        PRIMARY KEY (tenant, model, day, pipeline),
        FOREIGN KEY(tenant) REFERENCES volery_tenants (name))""",
    "INSERT INTO volery_usage SELECT *, '', '0' FROM volery_usage_copy",
    "DROP TABLE volery_usage_copy",
    """CREATE TABLE volery_receipts (
        once TEXT NOT NULL, tenant TEXT NOT NULL, at {double} NOT NULL, retries INTEGER NOT NULL,
        prompt_cost TEXT NOT NULL, output_cost TEXT NOT NULL, PRIMARY KEY (once))""",
    "CREATE INDEX volery_receipts_by_age ON volery_receipts (tenant, at)",
    """CREATE TABLE volery_prices (
        model TEXT NOT NULL, pipeline TEXT NOT NULL, prompt BIGINT NOT NULL,
        output BIGINT NOT NULL, cached BIGINT, PRIMARY KEY (model, pipeline))""",
)
# The first takes version 1 to version 2.
MIGRATIONS = [_ADD_PIPELINES, _ADD_ADAPTERS, _ADD_RESPONSES, _ADD_BILLS]


def migrate(db: sql.Connection) -> None:
    """All in the caller's transaction, so a step that fails leaves the ledger as it was."""
    if db.dialect.name == "postgresql":  # SQLite's transaction already keeps other routers out
        db.execute(sql.select(sql.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    latest = len(MIGRATIONS) + 1
    if not sql.inspect(db).has_table(version.name):
        _TABLES.create_all(db)
        db.execute(version.insert().values(version=latest))
    found = db.execute(version.select()).scalar_one()
    if found > latest:
        raise SetupError(f"the ledger has version {found}, and this Volery knows up to {latest}")
    for step in MIGRATIONS[found - 1 :]:
        step(db)
        db.execute(version.update().values(version=version.c.version + 1))
