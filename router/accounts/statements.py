"""A tenant's statement, as the pages of admin.proto, for whoever may read it."""

import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import asdict
from decimal import Decimal
from functools import partial, reduce
from typing import Any

from sqlalchemy import Connection

from volery.protos import admin_pb2 as pb
from volery.protos.api.errors import InvalidRequest, Unauthenticated
from volery.protos.api.money import MICRO
from volery.router.accounts import ledger
from volery.router.accounts.bank import Bank
from volery.router.accounts.records import EntrySum, Tenant, Usage, day_of, midnight_before
from volery.router.accounts.usage import read_usage

PAGE_ENTRIES, SUMMED_ENTRIES = 1000, 50_000  # in one transaction
_LAST_SECOND = 253_402_300_799  # of the year 9999, where dates end


async def statement(
    bank: Bank, key: str, name: str, since: float, until: float
) -> AsyncIterator[pb.StatementPage]:
    """It is read in short transactions, so that a long history holds up no charge."""
    reader = "" if bank.is_admin(key) else _own_name(bank, key, name)
    if not (name := name or reader):
        raise InvalidRequest("tenant", "with the admin key, say whose statement it is")
    if not since <= until:
        raise InvalidRequest("since", "must be a time that is not after `until`")
    span: dict[str, Any] = {"name": name, "since": since, "until": until}
    sums: list[EntrySum] = []
    after: int | None = 0
    while after is not None:
        add_up = partial(ledger.sum_entries, **span, after=after, most=SUMMED_ENTRIES)
        some, after = await bank.read(reader, add_up)
        sums += some
    yield await bank.read(reader, partial(_first_page, **span, sums=sums))

    within = [x for x in sums if x.kind != "opening"]
    after = min((x.first_id - 1 for x in within), default=0)
    last = max((x.last_id for x in within), default=0)  # later ones are not in the totals
    read = partial(ledger.read_entries, **span, most=PAGE_ENTRIES)
    while after < last:
        entries = await bank.read(reader, partial(read, after=after, last=last))
        after = entries[-1].id
        yield pb.StatementPage(entries=[x._asdict() for x in entries])


def tenant_to_proto(tenant: Tenant, secret: str = "") -> pb.Tenant:
    return pb.Tenant(
        name=tenant.name,
        terms=pb.Terms(**asdict(tenant.terms)),
        balance=tenant.balance,
        period_end=tenant.period_end if tenant.terms.renews else 0,
        keys=[pb.ApiKey(id=key.id, revoked=key.revoked) for key in tenant.keys],
        new_key=secret,
        used_tokens=tenant.used_tokens if tenant.terms.quota else 0,
        unpaid=_in_credits(tenant.unpaid),
    )


def _own_name(bank: Bank, key: str, name: str) -> str:
    """The refusal is the same whether or not the other tenant exists."""
    account = bank.authenticate(key)
    if not account or name not in ("", account.tenant.name):
        raise Unauthenticated("a statement needs its tenant's own key, or the cluster's admin key")
    return account.tenant.name


def _first_page(
    db: Connection, name: str, since: float, until: float, sums: list[EntrySum]
) -> pb.StatementPage:
    tenant = ledger.locked(db, name)
    days = read_usage(db, name, _day(since), _day(math.nextafter(until, -math.inf)))
    last_whole_day = _day(midnight_before(until) - 1)
    lines: dict[tuple[str, str], Usage] = defaultdict(Usage)
    for key, used in days.items():
        if key.day <= last_whole_day:  # a day that `until` cuts is in the next statement's sums
            lines[key.model, key.pipeline] = lines[key.model, key.pipeline].plus(used)
    kinds: Counter[str] = Counter()
    auctions: Counter[str] = Counter()  # by model
    for kind, model, amount, *_ in sums:
        kinds[kind] += amount
        if kind in ("charge", "refund"):
            auctions[model] -= amount

    summary = [("tokens", *key, used) for key, used in sorted(lines.items())]
    summary += [("auction", x, "", Usage(cost=auctions[x] * MICRO)) for x in sorted(auctions)]
    return pb.StatementPage(
        tenant=tenant_to_proto(tenant),
        usage=[
            pb.DayUsage(day=key.day, model=key.model, pipeline=key.pipeline, **_fields(used))
            for key, used in days.items()
        ],
        summary=[
            pb.SummaryLine(item=item, model=model, pipeline=pipeline, **_fields(used))
            for item, model, pipeline, used in summary
        ],
        totals=pb.Totals(
            **_fields(reduce(Usage.plus, (used for *_, used in summary), Usage())),
            opening_balance=kinds["opening"],
            credited=kinds["credit"] + kinds["renewal"],
            paid_for_tokens=-kinds["tokens"],
            paid_in_auctions=auctions.total(),
            closing_balance=kinds.total(),
        ),
    )


def _day(moment: float) -> str:
    return day_of(math.floor(min(max(moment, 0), _LAST_SECOND)))


def _fields(used: Usage) -> dict[str, Any]:
    return used._asdict() | {"cost": _in_credits(used.cost)}


def _in_credits(pico: int) -> str:
    return f"{Decimal(pico).scaleb(-12).normalize():f}"
