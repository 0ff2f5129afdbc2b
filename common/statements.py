"""Tenants and their statements as rows in credits, the same on the command line and over HTTP."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from volery.common.spreadsheets import Row
from volery.protos import admin_pb2 as pb
from volery.protos.api.money import as_credits


def _names(message: Any) -> list[str]:
    return [field.name for field in message.DESCRIPTOR.fields]


TERMS = _names(pb.Terms)
COLUMNS = {
    "entries": _names(pb.LedgerEntry),
    "usage": _names(pb.DayUsage),
    "summary": _names(pb.SummaryLine),
}
BALANCES = ["opening_balance", "credited", "paid_for_tokens", "paid_in_auctions", "closing_balance"]
_IN_MICRO = {"amount", "balance", "budget", "default_bid", *BALANCES}


def parse_time(text: str) -> float:
    """ISO 8601, in UTC unless it says otherwise. Raises ValueError."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("must be like 2026-01-31 or 2026-01-31T09:00+01:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def tenant_row(tenant: pb.Tenant) -> Row:
    return {
        "name": tenant.name,
        "balance": as_credits(tenant.balance),
        **_row(tenant.terms),
        "renews": _date(tenant.period_end) if tenant.period_end else None,
        "keys": [{"id": key.id, "revoked": key.revoked} for key in tenant.keys],
        "used_tokens": tenant.used_tokens,
        "unpaid": Decimal(tenant.unpaid or 0),
    }


def overview(first: pb.StatementPage) -> Row:
    """All of a statement but its entries."""
    account = tenant_row(first.tenant)
    del account["keys"]
    return {
        "tenant": first.tenant.name,
        "account": account,
        "totals": _row(first.totals),
        "summary": list(map(_row, first.summary)),
        "usage": list(map(_row, first.usage)),
    }


def table(page: pb.StatementPage, name: str) -> list[Row]:
    """What the page has of one of the tables in COLUMNS. The summary ends with its total."""
    rows = list(map(_row, getattr(page, name)))
    if name == "summary" and page.HasField("totals"):
        rows.append({"item": "total", "model": "", "pipeline": ""} | _row(page.totals))
    return rows


def _row(message: Any) -> Row:
    return {name: _value(name, getattr(message, name)) for name in _names(message)}


def _value(name: str, value: Any) -> object:
    if name == "cost":
        return Decimal(value or 0)
    if name == "at":
        return _date(value)
    return as_credits(value) if name in _IN_MICRO else value


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
