"""Tokens and their costs, which reach the ledger in batches. No request waits for that.

A router numbers its batches and sends each until it is confirmed, so each counts exactly once,
however long the ledger is away. A request leaves no row of its own but a receipt, which lapses.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sql
from sqlalchemy import Connection

from volery.router.accounts import ledger
from volery.router.accounts.records import Bill, Usage, UsageKey
from volery.router.accounts.schema import receipts, tenants, usage, writers

MOST_BILLS = 20_000  # that one batch tells apart. Only an outage gathers so many
RECEIPT_S = ledger.RETRY_S + 3600  # a retry is billed when it ends, and it may run for long


@dataclass
class UsageBatch:
    number: int
    rows: dict[UsageKey, Usage] = field(default_factory=lambda: defaultdict(Usage))
    bills: list[Bill] = field(default_factory=list)  # their costs are in `rows`, in full

    def add(self, key: UsageKey, used: Usage) -> None:
        self.rows[key] = self.rows[key].plus(used)

    def add_bill(self, bill: Bill) -> None:
        self.add(bill.key, Usage(cost=bill.cost))
        if bill.once and len(self.bills) < MOST_BILLS:
            self.bills.append(bill)

    def by_tenant(self) -> dict[str, Usage]:
        sums: dict[str, Usage] = defaultdict(Usage)
        for key, used in self.rows.items():
            sums[key.tenant] = sums[key.tenant].plus(used)
        return sums


def write_usage(db: Connection, writer: str, batch: UsageBatch, now: float) -> None:
    """The caller has locked its tenants."""
    mine = writers.c.name == writer
    if (last := db.scalar(sql.select(writers.c.batch).where(mine))) is None:
        db.execute(writers.insert().values(name=writer, batch=batch.number))
    elif last < batch.number:
        db.execute(writers.update().where(mine).values(batch=batch.number))
    else:
        return
    due = UsageBatch(batch.number, defaultdict(Usage, batch.rows))
    for key, paid in _paid_before(db, batch.bills):
        due.add(key, Usage(cost=-paid))
    _add_rows(db, due.rows)
    sums = due.by_tenant()
    with_quota = set(db.scalars(sql.select(tenants.c.name).where(tenants.c.quota > 0)))
    for name, used in sums.items():
        if (tokens := used.tokens if name in with_quota else 0) or used.cost:
            ledger.collect(db, name, now, tokens, used.cost)
    lapsed = receipts.c.tenant.in_(list(sums)), receipts.c.at < now - RECEIPT_S
    db.execute(receipts.delete().where(*lapsed))


def read_usage(db: Connection, name: str, first_day: str, last_day: str) -> dict[UsageKey, Usage]:
    rows = _read_rows(db, usage.c.tenant == name, usage.c.day.between(first_day, last_day))
    return dict(sorted(rows.items()))


def _read_rows(db: Connection, *conditions: sql.ColumnElement[bool]) -> dict[UsageKey, Usage]:
    query = sql.select(*usage.c[UsageKey._fields], *usage.c[Usage._fields]).where(*conditions)
    split = len(UsageKey._fields)
    return {UsageKey(*row[:split]): Usage(*row[split:]) for row in db.execute(query)}


def _add_rows(db: Connection, rows: Mapping[UsageKey, Usage]) -> None:
    """In three statements, however many tenants there are."""
    names, models, days = ({getattr(x, name) for x in rows} for name in ("tenant", "model", "day"))
    before = _read_rows(
        db, usage.c.tenant.in_(names), usage.c.model.in_(models), usage.c.day.in_(days)
    )
    new, grown = [], []
    for key, used in rows.items():
        if key in before:
            where = {f"its_{name}": value for name, value in key._asdict().items()}
            grown.append(where | before[key].plus(used)._asdict())
        else:
            new.append(key._asdict() | used._asdict())
    if grown:
        by_key = (usage.c[name] == sql.bindparam(f"its_{name}") for name in UsageKey._fields)
        db.execute(usage.update().where(*by_key), grown)
    if new:
        db.execute(usage.insert(), new)


def _paid_before(db: Connection, bills: Sequence[Bill]) -> list[tuple[UsageKey, int]]:
    """What earlier attempts cover of each retry's cost. Together they pay for the dearest prompt
    and the dearest output, so a first attempt that is cut short does not make a second one free.

    Resumed tokens may be anything, and so may the output that follows them. So that output is paid
    for in full, and output that was paid for covers resumed tokens of the same cost just once.
    Such attempts keep a receipt apart, lest their output cover a plain retry's.
    """
    if not bills:
        return []
    names = {name for bill in bills for name in (bill.once, _receipt_name(bill))}
    query = receipts.select().where(receipts.c.once.in_(names))
    latest = {row.once: row._asdict() for row in db.execute(query)}
    db.execute(receipts.delete().where(receipts.c.once.in_(list(latest))))
    covered = []
    for bill in bills:
        name, prompt, output, retries = _receipt_name(bill), 0, 0, 0
        before = latest.get(name) or latest.get(bill.once)
        if (
            before
            and before["retries"] < ledger.MOST_RESUMES
            and bill.began - before["at"] <= ledger.RETRY_S
        ):
            prompt, output = before["prompt_cost"], before["output_cost"]
            retries = before["retries"] + 1
        repeated = min(output, bill.resumed_cost if bill.resumes else bill.output_cost)
        covered.append((bill.key, min(prompt, bill.prompt_cost) + repeated))
        latest[name] = {
            "once": name,
            "tenant": bill.key.tenant,
            "at": bill.ended,
            "retries": retries,
            "prompt_cost": max(prompt, bill.prompt_cost),
            "output_cost": output - repeated + bill.output_cost,
        }
    db.execute(receipts.insert(), list(latest.values()))
    return covered


def _receipt_name(bill: Bill) -> str:
    return f"{bill.once}{'+' * bill.resumes}"
