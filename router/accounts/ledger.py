"""What is done to the ledger, each within the caller's transaction.

A balance changes only in `_post`, together with its entries, so a tenant's entries always sum to
its balance. A tenant's row is locked before anything of it is read for a change, and rows are
locked in order of name, so that two routers neither overspend nor deadlock.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection

from volery.protos.api.errors import AlreadyExists, InvalidRequest, NotFound
from volery.protos.api.money import MOST_MICRO, as_credits
from volery.router.accounts import schema
from volery.router.accounts.records import (
    Debit,
    Entry,
    Key,
    Tenant,
    Terms,
    Usage,
    UsageKey,
    check_name,
)
from volery.router.accounts.schema import entries, keys, tenants, usage

RETRY_S = 600  # after so long, a request with a used idempotency key is a new one
MOST_RESUMES = 4  # that one charge covers, since a client may resume with any tokens


def read_tenants(db: Connection) -> list[Tenant]:
    owned = defaultdict(list)
    for row in db.execute(keys.select().order_by(keys.c.id)):
        owned[row.tenant].append(Key(row.id, row.digest, row.revoked))
    rows = db.execute(tenants.select().order_by(tenants.c.name))
    return [_tenant(row)._replace(keys=tuple(owned[row.name])) for row in rows]


def add_tenant(db: Connection, name: str, terms: Terms, balance: int, now: float) -> None:
    check_name(name)
    terms.check()
    if db.execute(tenants.select().where(tenants.c.name == name)).first():
        raise AlreadyExists(f"name: there is already a tenant called {name}")
    db.execute(tenants.insert().values(name=name, balance=0, period_start=now, **asdict(terms)))
    _top_up(db, _locked(db, name), now)
    if balance:
        credit(db, name, balance, "opening balance", now)


def change_terms(db: Connection, name: str, changes: Mapping[str, Any], now: float) -> None:
    """A first budget, or a new period, starts now. A raised budget adds just the difference."""
    before = _locked(db, name)
    (terms := replace(before.terms, **changes)).check()
    _update(db, name, **asdict(terms))
    if terms.period_s != before.terms.period_s or not before.terms.budget:
        _update(db, name, period_start=now)
    if (raised := min(terms.budget - before.terms.budget, terms.budget - before.balance)) > 0:
        _post(db, name, [_entry("renewal", raised, now)])


def credit(db: Connection, name: str, amount: int, note: str, now: float) -> None:
    balance = _locked(db, name).balance
    if not 0 <= balance + amount <= MOST_MICRO:
        bounds = f"below 0 or over {as_credits(MOST_MICRO):,.0f}"
        raise InvalidRequest("amount", f"would take the balance of {as_credits(balance)} {bounds}")
    _post(db, name, [_entry("credit", amount, now, label=note)])


def add_key(db: Connection, name: str, key: Key) -> None:
    db.execute(keys.insert().values(tenant=_locked(db, name).name, **key._asdict()))


def revoke(db: Connection, name: str, key_id: str) -> None:
    """With no `key_id`, all of the tenant's keys."""
    owned = keys.c.tenant == _locked(db, name).name
    chosen = owned & (keys.c.id == _text(key_id)) if key_id else owned
    if not db.execute(keys.update().where(chosen).values(revoked=True)).rowcount:
        raise NotFound(f"key_id: {name} has no key of that id")


def renew_budgets(db: Connection, now: float) -> None:
    due = (tenants.c.budget > 0) & (tenants.c.period_start + tenants.c.period_s <= now)
    for name in sorted(db.scalars(sql.select(tenants.c.name).where(due))):
        tenant = _locked(db, name)
        if tenant.terms.budget and tenant.period_end <= now:  # another router may have been first
            _update(
                db, name, period_start=now - (now - tenant.period_start) % tenant.terms.period_s
            )
            _top_up(db, tenant, now)


def lock(db: Connection, names: Collection[str]) -> dict[str, int]:
    """Call it first with every tenant that a batch touches. Returns the balances."""
    return {name: _locked(db, name).balance for name in sorted(names)}


def debit(
    db: Connection, debits: Sequence[Debit], balances: dict[str, int], now: float
) -> list[int]:
    """What each has paid: no more than was left, and for a retry, what its first attempt paid."""
    retried = entries.c.once.in_([x for each in debits if each.once for x in _forms(each.once)])
    expired = entries.c.at < now - max((each.age_s for each in debits), default=0) - RETRY_S
    db.execute(entries.update().where(retried, expired).values(once=None))
    earlier = db.execute(entries.select().where(retried))
    before = {row.once.rstrip("+"): -row.amount for row in earlier}
    paid, new = [], defaultdict(list)
    for name, amount, attempt, once, model, label, resumes, _ in debits:
        if once in before:
            amount = before[once]
            if once and resumes:
                _count_resumption(db, once)
        elif amount := min(amount, balances[name]):
            balances[name] -= amount
            new[name].append(
                _entry("charge", -amount, now, model, label) | {"attempt": attempt, "once": once}
            )
            before |= {once: amount} if once else {}
        paid.append(amount)
    for name, rows in new.items():
        _post(db, name, rows)
    return paid


def _forms(once: str) -> list[str]:
    """A charge's `once` gains a + for each resumption, until it is found no more."""
    return [once + "+" * count for count in range(MOST_RESUMES)]


def _count_resumption(db: Connection, once: str) -> None:
    spent = sql.case((entries.c.once == _forms(once)[-1], None), else_=entries.c.once + "+")
    db.execute(entries.update().where(entries.c.once.in_(_forms(once))).values(once=spent))


def refund(db: Connection, debits: Sequence[Debit], balances: dict[str, int], now: float) -> None:
    """Gives back those of the debits that were committed. Doing it twice changes nothing."""
    for each in debits:
        charged = entries.c.attempt == each.attempt
        if row := db.execute(entries.select().where(charged)).first():
            db.execute(entries.update().where(charged).values(attempt=None, once=None))
            _post(db, each.tenant, [_entry("refund", -row.amount, now, row.model, row.label)])
            balances[each.tenant] -= row.amount


def add_usage(db: Connection, writer: str, batch: int, used: Mapping[UsageKey, Usage]) -> None:
    """A writer numbers its batches, and one that is sent again is counted once."""
    mine = schema.writers.c.name == writer
    if (last := db.scalar(sql.select(schema.writers.c.batch).where(mine))) is None:
        db.execute(schema.writers.insert().values(name=writer, batch=batch))
    elif last < batch:
        db.execute(schema.writers.update().where(mine).values(batch=batch))
    else:
        return
    for (tenant, model, day), counts in used.items():
        where = {"tenant": tenant, "model": model, "day": day}
        sums = {name: usage.c[name] + count for name, count in counts._asdict().items()}
        if not db.execute(usage.update().filter_by(**where).values(sums)).rowcount:
            db.execute(usage.insert().values(where | counts._asdict()))


def read_entries(
    db: Connection, name: str, since: float, until: float, after: int, most: int
) -> list[Entry]:
    chosen = (
        entries.c.tenant == name,
        entries.c.id > after,
        entries.c.at >= since,
        entries.c.at < until,
    )
    query = sql.select(*(entries.c[x] for x in Entry._fields)).where(*chosen).order_by(entries.c.id)
    return list(map(Entry._make, db.execute(query.limit(most))))


def read_usage(db: Connection, name: str) -> dict[UsageKey, Usage]:
    rows = db.execute(
        usage.select().filter_by(tenant=_locked(db, name).name).order_by("day", "model")
    )
    return {
        (row.tenant, row.model, row.day): Usage._make(getattr(row, name) for name in Usage._fields)
        for row in rows
    }


def _locked(db: Connection, name: str) -> Tenant:
    query = tenants.select().where(tenants.c.name == _text(name)).with_for_update()
    if not (row := db.execute(query).first()):
        raise NotFound(f"name: no tenant is called {name[:100]!r}")
    return _tenant(row)


def _tenant(row: Any) -> Tenant:
    terms = Terms(**{field.name: getattr(row, field.name) for field in fields(Terms)})
    return Tenant(row.name, terms, row.balance, row.period_start)


def _update(db: Connection, name: str, /, **values: Any) -> None:
    db.execute(tenants.update().where(tenants.c.name == name).values(values))


def _top_up(db: Connection, tenant: Tenant, now: float) -> None:
    if (missing := tenant.terms.budget - tenant.balance) > 0:
        _post(db, tenant.name, [_entry("renewal", missing, now)])


def _post(db: Connection, name: str, rows: list[dict[str, Any]]) -> None:
    after = tenants.c.balance + sum(row["amount"] for row in rows)
    change = tenants.update().where(tenants.c.name == name, after >= 0).values(balance=after)
    if not db.execute(change).rowcount:
        raise RuntimeError(f"the balance of {name} changed while its row was locked")
    db.execute(entries.insert(), [row | {"tenant": name} for row in rows])


def _entry(kind: str, amount: int, now: float, model: str = "", label: str = "") -> dict[str, Any]:
    return {"kind": kind, "amount": amount, "at": now, "model": model, "label": _text(label)}


def _text(text: str) -> str:
    """PostgreSQL cannot store a NUL, and one label with it would fail a whole batch."""
    return text.replace("\0", "\ufffd")
