"""What is done to the ledger, each within the caller's transaction.

A balance changes only in `_move`, together with its entries, so a tenant's entries always sum to
its balance. A tenant's row is locked before anything of it is read for a change, and rows are
locked in order of name, so that two routers neither overspend nor deadlock.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection

from volery.protos.api.errors import AlreadyExists, InvalidRequest, NotFound
from volery.protos.api.money import MICRO, MOST_MICRO, as_credits
from volery.router.accounts.records import (
    Debit,
    Entry,
    EntrySum,
    Key,
    Tenant,
    Terms,
    check_name,
    day_of,
    midnight_before,
)
from volery.router.accounts.schema import entries, keys, tenants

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
    _top_up(db, locked(db, name), now)
    if balance:
        credit(db, name, balance, "opening balance", now)


def change_terms(db: Connection, name: str, changes: Mapping[str, Any], now: float) -> None:
    """A first budget or quota, or a new period, starts now. A raised budget adds the difference."""
    before = locked(db, name)
    (terms := replace(before.terms, **changes)).check()
    _update(db, name, **asdict(terms))
    if terms.period_s != before.terms.period_s or not before.terms.renews:
        _update(db, name, period_start=now, used_tokens=0)
    if (raised := min(terms.budget - before.terms.budget, terms.budget - before.balance)) > 0:
        _post(db, name, [_entry("renewal", raised, now)])
        collect(db, name, now)


def credit(db: Connection, name: str, amount: int, note: str, now: float) -> None:
    balance = locked(db, name).balance
    if not 0 <= balance + amount <= MOST_MICRO:
        bounds = f"below 0 or over {as_credits(MOST_MICRO):,.0f}"
        raise InvalidRequest("amount", f"would take the balance of {as_credits(balance)} {bounds}")
    _post(db, name, [_entry("credit", amount, now, label=note)])
    collect(db, name, now)


def add_key(db: Connection, name: str, key: Key) -> None:
    db.execute(keys.insert().values(tenant=locked(db, name).name, **key._asdict()))


def revoke(db: Connection, name: str, key_id: str) -> None:
    """With no `key_id`, all of the tenant's keys."""
    owned = keys.c.tenant == locked(db, name).name
    chosen = owned & (keys.c.id == _text(key_id)) if key_id else owned
    if not db.execute(keys.update().where(chosen).values(revoked=True)).rowcount:
        raise NotFound(f"key_id: {name} has no key of that id")


def renew_periods(db: Connection, now: float) -> None:
    renews = (tenants.c.budget > 0) | (tenants.c.quota > 0)
    due = renews & (tenants.c.period_start + tenants.c.period_s <= now)
    for name in sorted(db.scalars(sql.select(tenants.c.name).where(due))):
        tenant = locked(db, name)
        if tenant.terms.renews and tenant.period_end <= now:  # another router may have been first
            start = now - (now - tenant.period_start) % tenant.terms.period_s
            _update(db, name, period_start=start, used_tokens=0)
            _top_up(db, tenant, now)
            collect(db, name, now)


def lock(db: Connection, names: Collection[str]) -> dict[str, int]:
    """Call it first with every tenant that a batch touches. Returns the balances."""
    return {name: locked(db, name).balance for name in sorted(names)}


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


def collect(db: Connection, name: str, now: float, tokens: int = 0, cost: int = 0) -> None:
    """Adds to what the tenant has used and owes. It pays the whole micro-credits that it can."""
    tenant = locked(db, name)
    owed = tenant.unpaid + cost
    amount = min(owed // MICRO, tenant.balance)
    _update(db, name, used_tokens=tenant.used_tokens + tokens, unpaid=owed - amount * MICRO)
    if not amount:
        return
    today = f"tokens {name} {day_of(now)}"
    grow = entries.update().filter_by(attempt=today).values(amount=entries.c.amount - amount)
    if db.execute(grow).rowcount:
        _move(db, name, -amount)
    else:
        _post(db, name, [_entry("tokens", -amount, now) | {"attempt": today}])


def read_entries(
    db: Connection,
    name: str,
    since: float,
    until: float,
    after: int,
    most: int,
    last: int = sys.maxsize,
) -> list[Entry]:
    chosen = (
        entries.c.tenant == name,
        entries.c.id > after,
        entries.c.id <= last,
        ~_before(since),
        _before(until),
    )
    query = sql.select(*(entries.c[x] for x in Entry._fields)).where(*chosen).order_by(entries.c.id)
    return list(map(Entry._make, db.execute(query.limit(most))))


def sum_entries(
    db: Connection, name: str, since: float, until: float, after: int, most: int
) -> tuple[list[EntrySum], int | None]:
    """Of the tenant's next `most` entries, those before `until`, by kind and model. All from before
    `since` have the kind "opening". Also the id to go on after, unless these were the last."""
    ids, chosen = entries.c.id, [entries.c.tenant == name, entries.c.id > after]
    if last := db.scalar(sql.select(ids).where(*chosen).order_by(ids).offset(most - 1).limit(1)):
        chosen.append(ids <= last)
    kind = sql.case((_before(since), "opening"), else_=entries.c.kind).label("sort")
    amount = sql.func.sum(entries.c.amount)
    query = sql.select(kind, entries.c.model, amount, sql.func.min(ids), sql.func.max(ids))
    rows = db.execute(query.where(*chosen, _before(until)).group_by("sort", "model"))
    return [EntrySum(kind, model, int(x), *ends) for kind, model, x, *ends in rows], last


def locked(db: Connection, name: str) -> Tenant:
    query = tenants.select().where(tenants.c.name == _text(name)).with_for_update()
    if not (row := db.execute(query).first()):
        raise NotFound(f"name: no tenant is called {name[:100]!r}")
    return _tenant(row)


def _before(moment: float) -> sql.ColumnElement[bool]:
    """An entry for tokens grows all day, so it is before a moment only once its day has ended."""
    at = entries.c.at
    return (at < moment) & ((entries.c.kind != "tokens") | (at < midnight_before(moment)))


def _tenant(row: Any) -> Tenant:
    terms = Terms(**{field.name: getattr(row, field.name) for field in fields(Terms)})
    return Tenant(row.name, terms, row.balance, row.period_start, (), row.used_tokens, row.unpaid)


def _update(db: Connection, name: str, /, **values: Any) -> None:
    db.execute(tenants.update().where(tenants.c.name == name).values(values))


def _top_up(db: Connection, tenant: Tenant, now: float) -> None:
    if (missing := tenant.terms.budget - tenant.balance) > 0:
        _post(db, tenant.name, [_entry("renewal", missing, now)])


def _post(db: Connection, name: str, rows: list[dict[str, Any]]) -> None:
    _move(db, name, sum(row["amount"] for row in rows))
    db.execute(entries.insert(), [row | {"tenant": name} for row in rows])


def _move(db: Connection, name: str, amount: int) -> None:
    after = tenants.c.balance + amount
    change = tenants.update().where(tenants.c.name == name, after >= 0).values(balance=after)
    if not db.execute(change).rowcount:
        raise RuntimeError(f"the balance of {name} changed while its row was locked")


def _entry(kind: str, amount: int, now: float, model: str = "", label: str = "") -> dict[str, Any]:
    return {"kind": kind, "amount": amount, "at": now, "model": model, "label": _text(label)}


def _text(text: str) -> str:
    """PostgreSQL cannot store a NUL, and one label with it would fail a whole batch."""
    return text.replace("\0", "\ufffd")
