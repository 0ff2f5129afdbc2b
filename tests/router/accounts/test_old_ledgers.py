"""Ledgers that earlier versions wrote, against what those versions read back from them."""

import asyncio
import contextlib
import json
import math
import sqlite3
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sql

from volery.router.accounts import schema
from volery.router.accounts.bank import Bank
from volery.router.accounts.database import Database
from volery.router.accounts.records import Bill, Debit, Usage, UsageKey
from volery.router.accounts.statements import statement

from support.ledgers import audit, transaction

OLD = Path(__file__).parent / "old_ledgers"
AS_READ = json.loads((OLD / "as_read.json").read_text())  # the same in every version
every_version = pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))


def restore(location, version):
    if location.startswith("postgresql"):
        with psycopg.connect(location) as old:
            old.execute((OLD / f"{version}.postgresql.sql").read_text("utf-8"))
    else:
        with contextlib.closing(sqlite3.connect(location)) as old:
            old.executescript((OLD / f"{version}.sqlite.sql").read_text("utf-8"))


def as_then(messages, rows):
    return [{key: getattr(x, key) for key in row} for x, row in zip(messages, rows, strict=True)]


@every_version
def test_it_opens_with_its_balances_and_statements_whole_and_takes_bills(location, version):
    async def read(bank, name):
        return [page async for page in statement(bank, f"vk-{name}", "", 0, math.inf)]

    async def main():
        await (bank := Bank(Database(location), "")).start()
        for name, then in AS_READ.items():
            first, page = await read(bank, name)
            assert first.tenant.balance == first.totals.closing_balance == then["balance"]
            assert as_then([first.tenant.terms], [then["terms"]]) == [then["terms"]]
            assert [[x.id, x.revoked] for x in bank.account(name).tenant.keys] == then["keys"]
            assert as_then(first.usage, then["usage"]) == then["usage"]
            assert as_then(page.entries, then["entries"]) == then["entries"]
        assert await bank.charge(Debit("zeta", 5, "new", None, "m", "new")) == 5
        for pipeline in ("", "p"):
            bank.record(key := UsageKey("zeta", "2026-01-31", "m", pipeline), Usage(1, 10))
            bank.bill(Bill(key, 10_000_000, 0, f"key {pipeline}"))
        await bank.stop()
        await (bank := Bank(Database(location), "")).start()
        first, _ = await read(bank, "zeta")
        await bank.stop()
        return [(x.pipeline, x.requests, x.prompt_tokens, x.cost) for x in first.usage]

    restore(location, version)
    assert asyncio.run(main()) == [("", 2, 12, "0.00001"), ("p", 1, 10, "0.00001")]
    balances = {name: then["balance"] for name, then in AS_READ.items()}
    assert audit(location)[0] == balances | {"zeta": balances["zeta"] - 25}


@every_version
def test_it_gets_the_tables_of_a_new_one(location, version):
    def tables(location):
        with transaction(location) as db:
            found = sql.inspect(db)
            facts = found.get_columns, found.get_indexes, found.get_pk_constraint
            facts += found.get_foreign_keys, found.get_unique_constraints
            return {x: repr([fact(x) for fact in facts]) for x in found.get_table_names()}

    restore(location, version)
    migrated = tables(location)
    with transaction(location) as db:
        (found := sql.MetaData()).reflect(db)
        found.drop_all(db)
    assert migrated == tables(location)
