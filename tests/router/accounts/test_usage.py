"""Tokens' costs on their way into the ledger, and the caps that count them. Time is given."""

import asyncio
import contextlib
import random

import pytest
import sqlalchemy as sql

from volery.protos.api.errors import OverCap, Unavailable
from volery.protos.api.money import MICRO
from volery.protos.wire.frames import TenantUse
from volery.router.accounts import ledger, schema, usage
from volery.router.accounts.account import Account
from volery.router.accounts.bank import Bank
from volery.router.accounts.database import Database
from volery.router.accounts.records import Bill, Tenant, Terms, Usage, UsageKey
from volery.router.accounts.usage import UsageBatch, read_usage, write_usage

from support.ledgers import audit, transaction

KEY = UsageKey("x", "2026-01-31", "model")
DAY = 86_400


def write(db, number, *bills, now=0, writer="w", used=Usage(1, 10, 4, 5)):  # noqa: B008
    batch = UsageBatch(number)
    for bill in bills:
        batch.add(KEY, used)
        batch.add_bill(bill)
    write_usage(db, writer, batch, now)


def billed(db):
    return read_usage(db, "x", KEY.day, KEY.day)[KEY]


def test_a_batch_that_is_sent_again_is_counted_once(location):
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(), 100, 0)
        for writer, number in (("a", 1), ("a", 1), ("b", 1), ("a", 2)):
            write(db, number, Bill(KEY, MICRO, MICRO), writer=writer)
        assert billed(db) == Usage(3, 30, 12, 15, 6 * MICRO)
    assert audit(location)[0] == {"x": 94}


def test_nothing_is_lost_to_rounding_or_an_empty_balance_and_a_day_has_one_entry(location):
    draws, cost, credited, debts = random.Random(0), 0, 0, 0
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(), 0, 0)
        for number in range(1, 90):
            now = number * DAY / 30 - 1
            if number % 30 == 10:
                ledger.credit(db, "x", 14, "", now)
                credited += 14
            else:
                write(db, number, bill := Bill(KEY, draws.randrange(MICRO), 1), now=now)
                cost += bill.cost
            tenant, paid = ledger.locked(db, "x"), min(cost // MICRO, credited)
            assert (tenant.balance, tenant.unpaid) == (credited - paid, cost - paid * MICRO)
            debts += tenant.unpaid >= MICRO
        kinds = [x.kind for x in ledger.read_entries(db, "x", 0, 1e9, 0, 999)]
        assert (billed(db).cost, kinds.count("tokens"), 0 < debts < 60) == (cost, 3, True)
    audit(location)


def test_a_cost_past_64_bits_stays_exact(location):
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(), 5, 0)
        for number in (1, 2):
            write(db, number, Bill(KEY, 10**24, 1))
        assert billed(db).cost == ledger.locked(db, "x").unpaid + 5 * MICRO == 2 * 10**24 + 2


@pytest.mark.parametrize("in_one_batch", [False, True])
def test_attempts_pay_for_the_dearest_prompt_and_output_and_cover_four_retries(
    location, in_one_batch
):
    bills = [Bill(KEY, *x, "k") for x in [(100, 1), (10, 50), (10, 20), (10, 50), (10, 50), (3, 4)]]
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(), 0, 0)
        for number, some in enumerate([bills] if in_one_batch else zip(bills), 1):
            write(db, number, *some)
        assert billed(db).cost == 100 + 50 + 3 + 4


@pytest.mark.parametrize(
    ("attempts", "paid"),
    [
        ([(30, None), (72, 28)], 1000 + 102),  # two tokens were lost on their way
        ([(5, 99)] * 3, 1000 + 3 * 104 - 2 * 5),
        ([(50, None), (1, 50), (1, 50)], 1000 + 50 + 1 + 50),
        ([(50, 1), (50, None)], 2 * 1000 + 101),
    ],
)
def test_output_that_was_paid_for_covers_resumed_tokens_once(tmp_path, attempts, paid):
    bills = [Bill(KEY, 1000, new, "k", 0, 0, bool(old), old or 0) for new, old in attempts]
    with transaction(tmp_path / "ledger.db") as db:
        ledger.add_tenant(db, "x", Terms(), 0, 0)
        for number, bill in enumerate(bills, 1):
            write(db, number, bill)
        assert billed(db).cost == paid


def test_a_receipt_covers_what_begins_within_ten_minutes_and_is_then_deleted(location):
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(), 0, 0)
        write(db, 1, Bill(KEY, 1, 0, "long"), Bill(KEY, 10, 0, "late"))
        write(
            db, 2, Bill(KEY, 1, 0, "long", 600, 3000), Bill(KEY, 10, 0, "late", 601, 602), now=3000
        )
        write(db, 3, Bill(KEY, 100, 0, "new", DAY, DAY), now=DAY)
        assert billed(db).cost == 1 + 2 * 10 + 100
        assert db.scalars(sql.select(schema.receipts.c.once)).all() == ["new"]


def test_a_new_period_renews_the_quota_and_takes_a_debt_from_the_budget(location):
    with transaction(location) as db:
        ledger.add_tenant(db, "x", Terms(quota=50, period_s=10), 0, 0)
        write(db, 1, Bill(KEY, 0, 0))
        ledger.change_terms(db, "x", {"quota": 60, "budget": 100}, 5)
        write(db, 2, Bill(KEY, 130 * MICRO, 0), now=6)
        seen = []
        for now in (9, 10):
            ledger.renew_periods(db, now)
            tenant = ledger.locked(db, "x")
            seen.append((tenant.used_tokens, tenant.balance, tenant.unpaid, tenant.period_end))
    assert seen == [(30, 0, 30 * MICRO, 10), (0, 70, 0, 20)]


def test_bills_whose_commit_is_in_doubt_are_paid_once(tmp_path, monkeypatch):
    with transaction(location := tmp_path / "ledger.db") as db:
        ledger.add_tenant(db, "x", Terms(), 100, 0)
    database = Database(str(location))
    monkeypatch.setattr(usage, "MOST_BILLS", 1)

    @contextlib.contextmanager
    def commits_and_fails():
        del database.transaction
        with database.transaction() as db:
            yield db
        raise Unavailable("the connection broke")

    async def main():
        await (bank := Bank(database, "")).start()
        for key in "ab":
            bank.bill(Bill(KEY, 3 * MICRO, 0, key))
        database.transaction = commits_and_fails
        while not bank.away:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        bank.bill(Bill(KEY, 10 * MICRO, 0))
        await bank.stop()
        return bank.account("x")

    account = asyncio.run(main())
    assert (audit(location)[0], account.tenant.balance, account.unwritten_cost) == (
        {"x": 84},
        84,
        0,
    )


def refusal(account, now):
    try:
        return account.check_caps(now, is_priced=True)
    except OverCap as error:
        return error


@pytest.mark.parametrize("most", [1, 7, 600])
def test_requests_a_minute_allow_so_many_at_once_and_the_wait_that_is_told_is_the_least(most):
    account, now, served = Account(Tenant("x", Terms(requests_per_minute=most), 1)), 0, []
    while now < 600:
        if error := refusal(account, now):
            assert f"{most} requests_per_minute" in error.cause
            assert refusal(account, now + error.retry_after_s - 1)
            now += error.retry_after_s
            assert not refusal(account, now)
        account.count_request(now)
        served.append(now)
    assert served.count(0) == most
    assert 11 * most - 10 <= len(served) <= 11 * most + 1


def test_a_refusal_tells_the_longest_wait_and_counts_the_budgets_that_a_debt_will_take():
    terms = Terms(budget=10, period_s=100, quota=5, requests_per_minute=1)
    account = Account(Tenant("x", terms, 0, used_tokens=5, unpaid=25 * MICRO))
    account.count_request(30)
    assert str(refusal(account, 30)).endswith("its budget for this period; retry in 272 s")
    account.tenant = account.tenant._replace(unpaid=0, balance=1)
    assert str(refusal(account, 30)).endswith("5 tokens for this period; retry in 72 s")


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        ({"held_tokens": 5}, "quota is held"),
        ({"unwritten_tokens": 5}, "has used its quota"),
        ({"held_cost": 9}, "credit is held"),
        ({"unwritten_cost": 9}, "no credit left"),
    ],
)
def test_another_routers_use_counts_while_it_is_told(use, cause):
    account = Account(Tenant("x", Terms(quota=5, period_s=100), 9))
    account.note_use(TenantUse(), TenantUse(**use), 0)
    assert cause in refusal(account, 0).cause
    account.note_use(TenantUse(**use), TenantUse(), 0)
    assert not refusal(account, 0)
