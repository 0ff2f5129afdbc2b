"""The ledger and the bank, on SQLite and on a real PostgreSQL."""

import asyncio
import contextlib
import random
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

from volery.protos.api.errors import InvalidRequest, SetupError, Unavailable
from volery.router.accounts import bank as banking
from volery.router.accounts import ledger, schema
from volery.router.accounts.bank import Bank
from volery.router.accounts.database import Database
from volery.router.accounts.records import Debit, Terms, Usage, UsageKey
from volery.router.accounts.usage import read_usage

from support.ledgers import audit, transaction
from support.paths import RELEASE


def add(location, **balances):
    with transaction(location) as db:
        for name, balance in balances.items():
            ledger.add_tenant(db, name, Terms(), balance, 0)


def debit(tenant, amount, attempt, once=None):
    return Debit(tenant, amount, str(attempt), once, "model", str(attempt))


def pay(db, debits):
    return ledger.debit(db, debits, ledger.lock(db, {x.tenant for x in debits}), 0)


def test_random_operations_keep_the_balances_of_a_plain_model(location):
    draws, expected, charged, first = random.Random(0), {"x": 500, "y": 0}, {}, {}
    add(location, **expected)
    with contextlib.closing(Database(location)) as database:
        for attempt in range(300):
            name, amount, chance = draws.choice("xy"), draws.randint(1, 60), draws.random()
            with contextlib.suppress(InvalidRequest), database.transaction() as db:
                if chance < 0.3:
                    ledger.credit(db, name, amount := 3 * amount - 60, "", 0)
                    expected[name] += amount
                elif chance < 0.9:
                    once = draws.choice([None, f"{name}{draws.randrange(20)}"])
                    (paid,) = pay(db, [each := debit(name, amount, attempt, once)])
                    assert paid == first.get(once, min(amount, expected[name]))
                    if paid and once not in first:
                        expected[name], charged[each] = expected[name] - paid, paid
                        first |= {once: paid} if once else {}
                elif charged:
                    each = draws.choice(list(charged))
                    ledger.refund(db, [each, each], ledger.lock(db, [each.tenant]), 0)
                    expected[each.tenant] += charged.pop(each)
                    first.pop(each.once, None)
    assert audit(location) == (expected, {x.label: paid for x, paid in charged.items()})


def test_two_routers_never_overspend_or_charge_a_retry_twice(location):
    add(location, x=1000, y=10**6)

    def router(number):
        with contextlib.closing(Database(location)) as database:
            for i in range(40):
                batch = [debit("x", 30, f"{number}x{i}"), debit("y", 7, f"{number}y{i}", f"k{i}")]
                with database.transaction() as db:
                    yield pay(db, batch[:: 1 if number else -1])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda number: list(router(number)), (0, 1)))
    assert audit(location)[0] == {"x": 0, "y": 10**6 - 40 * 7}


def test_a_budget_is_topped_up_once_a_period_and_does_not_pile_up(location):
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(budget=100, period_s=10), 0, 0)
        pay(db, [debit("x", 70, 1)])
        seen = []
        for now in (9, 35, 36):
            ledger.renew_periods(db, now)
            seen.append(ledger.read_tenants(db)[0])
            pay(db, [debit("x", 1, now)])
    assert [(x.balance, x.period_end) for x in seen] == [(30, 10), (100, 40), (99, 40)]


def test_changing_a_budget_gives_only_what_is_added(location):
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(budget=100, period_s=10), 0, 0)
        pay(db, [debit("x", 100, 1)])
        seen = []
        for budget in (99, 120):
            ledger.change_terms(db, "x", {"budget": budget}, 5)
            seen.append(ledger.read_tenants(db)[0])
    assert [(x.balance, x.period_end) for x in seen] == [(0, 10), (21, 10)]


def test_an_idempotency_key_lapses(location):
    add(location, x=100)
    with transaction(location) as db:
        paid = [
            ledger.debit(db, [debit("x", amount, now, "k")], ledger.lock(db, "x"), now)
            for amount, now in ((1, 0), (5, 600), (7, 601))
        ]
    assert paid == [[1], [1], [7]]


def test_migrations_run_once_in_order_and_a_failed_one_changes_nothing(location, monkeypatch):
    add(location, x=5)

    def step(text):
        return lambda db: db.execute(sql.text(text))

    steps = [
        *schema.MIGRATIONS,
        step("ALTER TABLE volery_tenants ADD COLUMN extra INTEGER DEFAULT 1"),
        step("UPDATE volery_tenants SET extra = extra + 1"),
    ]
    monkeypatch.setattr(schema, "MIGRATIONS", [*steps, step("no such statement")])
    with pytest.raises(Unavailable):
        audit(location)
    monkeypatch.setattr(schema, "MIGRATIONS", steps)
    for _ in range(2):
        with transaction(location) as db:
            assert db.execute(sql.text("SELECT balance, extra FROM volery_tenants")).one() == (5, 2)
    monkeypatch.undo()
    with pytest.raises(SetupError, match="has version 7, and this Volery knows up to 5"):
        audit(location)


def test_a_ledger_of_version_1_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(file := tmp_path / "old.db")) as old:
        old.executescript((RELEASE / "ledger.sql").read_text())
    assert audit(file) == ({"acme": 4_750_000}, {"first": 250_000})
    with transaction(file) as db:
        (tenant,) = ledger.read_tenants(db)
        assert tenant.terms == Terms(budget=5_000_000, period_s=86_400, isolated=True)
        assert [(key.id, key.revoked) for key in tenant.keys] == [("vk-01234567", False)]
        used = read_usage(db, "acme", "2026-01-31", "2026-01-31")
        assert used == {UsageKey("acme", "2026-01-31", "m"): Usage(1, 10, 4, 5)}
        assert pay(db, [debit("acme", 9, "retry", once="key")]) == [250_000]


CHARGER = """
import asyncio, itertools, sys
from volery.router.accounts.bank import Bank
from volery.router.accounts.database import Database
from volery.router.accounts.records import Debit

async def main():
    bank, numbers = Bank(Database(sys.argv[1]), ""), map(str, itertools.count())
    await bank.start()
    async def client(name):
        for n in numbers:
            print(n, await bank.charge(Debit(name, 3, n, None, "", n)), flush=True)
    await asyncio.gather(*map(client, "xy" * 10))
asyncio.run(main())
"""


def test_every_charge_that_was_reported_outlives_a_kill(location):
    add(location, x=10**6, y=10**6)
    command = [sys.executable, "-c", CHARGER, location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        lines = [child.stdout.readline() for _ in range(500)]
        child.kill()
        lines += [line for line in child.stdout if line.endswith("\n")]
    reported = {label: int(amount) for label, amount in map(str.split, lines)}
    assert reported.items() <= audit(location)[1].items()
    assert set(reported.values()) == {3}


def test_a_charge_that_commits_too_late_is_waived_and_refunded(location, monkeypatch):
    add(location, x=100)
    real = ledger.debit
    monkeypatch.setattr(ledger, "debit", lambda *args: time.sleep(0.3) or real(*args))

    async def main():
        bank = Bank(Database(location), "")
        await bank.start()
        monkeypatch.setattr(banking, "PATIENCE_S", 0.05)
        paid = await bank.charge(debit("x", 30, "late"))
        monkeypatch.undo()
        await bank.stop()
        return paid

    assert asyncio.run(main()) is None
    assert audit(location) == ({"x": 100}, {})
    with transaction(location) as db:
        kinds = [x.kind for x in ledger.read_entries(db, "x", 0, 1e12, 0, 10)]
    assert kinds == ["credit", "charge", "refund"]


@pytest.mark.parametrize("url", ["mysql://u:secret@127.0.0.1/x", "postgresql://u:secret@h:port/x"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(SetupError, match="ledger") as caught:
        Database(url)
    assert "secret" not in str(caught.value)


def test_a_new_file_may_be_opened_by_several_threads_at_once(tmp_path):
    def tenants(database):
        with contextlib.closing(database), database.transaction() as db:
            return ledger.read_tenants(db)

    with ThreadPoolExecutor(4) as threads:
        for number in range(40):
            databases = [Database(str(tmp_path / f"{number}.db")) for _ in range(4)]
            assert list(threads.map(tenants, databases)) == [[]] * 4
