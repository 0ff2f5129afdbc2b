"""`volery tenants`: the admin service on the command line. Amounts are in credits."""

import argparse
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

from volery.client.connection import open_channel
from volery.client.errors import as_volery_error, reaching
from volery.client.requests import metadata
from volery.cluster.commands.query import add_connection_flags, tls_of
from volery.cluster.commands.rows import Row, print_csv, print_json, print_table
from volery.cluster.home import admin_key
from volery.common.options import Commands
from volery.protos import admin_pb2 as pb
from volery.protos.admin_pb2_grpc import AdminStub
from volery.protos.api.errors import SetupError
from volery.protos.api.money import MICRO, MOST_MICRO, as_credits

AdminCall = Callable[[str, Any], Any]  # a method's name and its request

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TERMS = [field.name for field in pb.Terms.DESCRIPTOR.fields]
_TENANT = ["name", "balance", *_TERMS, "renews", "keys"]
_ENTRY = ["id", "at", "kind", "amount", "model", "label"]
_USAGE = [field.name for field in pb.DayUsage.DESCRIPTOR.fields]


def register(commands: Commands) -> None:
    parser = commands.add_parser("tenants", help="manage tenants, their keys and their credit")
    command = partial(_command, parser.add_subparsers(required=True, metavar="ACTION"))
    add = command("add", "add a tenant, and print its API key", _add)
    add.add_argument("--balance", type=_micro, default=0, metavar="CREDITS")
    for each in (add, command("set", "change a tenant's terms; 0 is none", _set)):
        flag = each.add_argument
        flag("--budget", type=_micro, metavar="CREDITS", help="topped up to this each period")
        flag("--period", type=_seconds, dest="period_s", metavar="30d", help="in s, m, h, d or w")
        flag("--default-bid", type=_micro, metavar="CREDITS")
        flag("--max-running", type=_count, metavar="N", help="most open requests")
        flag("--tokens-per-minute", type=_count, metavar="N")
        flag("--isolated", action=argparse.BooleanOptionalAction, help="share no cached prefixes")
    command("list", "list the tenants", _list)
    credit = command("credit", "add to a balance, or take from it", _credit)
    credit.add_argument("amount", type=_micro, metavar="CREDITS")
    credit.add_argument("--note", default="", help="shown in the statement")
    command("key", "print a further API key", _key)
    revoke = command("revoke", "revoke a tenant's keys", _revoke)
    revoke.add_argument("--key-id", metavar="ID", help="only this one, as `list` shows it")
    statement = command("statement", "a tenant's ledger entries and token usage", _statement)
    for name in ("--since", "--until"):
        statement.add_argument(name, type=_time, metavar="DATE", help="ISO 8601; UTC by default")
    statement.add_argument("--usage", action="store_true", help="with --csv: usage, not entries")


def _command(
    actions: Commands, name: str, help: str, action: Callable[[AdminCall, argparse.Namespace], None]
) -> argparse.ArgumentParser:
    def run(args: argparse.Namespace) -> None:
        key = metadata(admin_key())
        with (
            open_channel(args.address, tls_of(args)) as channel,
            reaching(args.address),
            as_volery_error(),
        ):
            stub = AdminStub(channel)
            action(lambda method, request: getattr(stub, method)(request, metadata=key), args)

    parser = actions.add_parser(name, help=help)
    if name != "list":
        parser.add_argument("name", type=_text)
    add_connection_flags(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    if name in ("list", "statement"):
        form.add_argument("--csv", action="store_true", help="safe to open in a spreadsheet")
    parser.set_defaults(run=run)
    return parser


def _add(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.AddTenantRequest(name=args.name, terms=_terms(args), balance=args.balance)
    _show(call("AddTenant", request), args)


def _set(call: AdminCall, args: argparse.Namespace) -> None:
    _show(call("SetTerms", pb.SetTermsRequest(name=args.name, terms=_terms(args))), args)


def _credit(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.CreditRequest(name=args.name, amount=args.amount, note=_text(args.note))
    _show(call("Credit", request), args)


def _key(call: AdminCall, args: argparse.Namespace) -> None:
    _show(call("AddKey", pb.AddKeyRequest(name=args.name)), args)


def _revoke(call: AdminCall, args: argparse.Namespace) -> None:
    if args.key_id == "":  # as from an unset shell variable; it would mean every key
        raise SetupError("--key-id is empty")
    _show(call("Revoke", pb.RevokeRequest(name=args.name, key_id=_text(args.key_id or ""))), args)


def _list(call: AdminCall, args: argparse.Namespace) -> None:
    rows = list(map(_tenant, call("ListTenants", pb.ListTenantsRequest())))
    if args.json:
        print_json({"tenants": rows})
    else:
        (print_csv if args.csv else print_table)(_TENANT, map(_flat, rows))


def _statement(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.StatementRequest(name=args.name, since=args.since, until=args.until)
    pages: Iterator[pb.StatementPage] = call("Statement", request)
    usage = [{name: getattr(day, name) for name in _USAGE} for day in next(pages).usage]
    entries = map(_entry, chain.from_iterable(page.entries for page in pages))
    if args.json:
        print_json({"tenant": args.name, "entries": list(entries), "usage": usage})
    elif args.csv:
        print_csv(*((_USAGE, usage) if args.usage else (_ENTRY, entries)))
    else:
        print_table(_ENTRY, entries)
        print()
        print_table(_USAGE, usage)


def _show(tenant: pb.Tenant, args: argparse.Namespace) -> None:
    if args.json:
        print_json(_tenant(tenant) | ({"api_key": tenant.new_key} if tenant.new_key else {}))
        return
    print_table(_TENANT, [_flat(_tenant(tenant))])
    if tenant.new_key:
        print(f"\nAPI key, which is not shown again: {tenant.new_key}")


def _terms(args: argparse.Namespace) -> pb.Terms:
    return pb.Terms(**{name: getattr(args, name) for name in _TERMS})


def _tenant(tenant: pb.Tenant) -> Row:
    terms = {name: getattr(tenant.terms, name) for name in _TERMS}
    return {
        "name": tenant.name,
        "balance": as_credits(tenant.balance),
        **terms,
        **{name: as_credits(terms[name]) for name in ("budget", "default_bid")},
        "renews": _date(tenant.period_end) if tenant.period_end else None,
        "keys": [{"id": key.id, "revoked": key.revoked} for key in tenant.keys],
    }


def _flat(tenant: Row) -> Row:
    return tenant | {"keys": " ".join(key["id"] for key in tenant["keys"] if not key["revoked"])}


def _entry(entry: pb.LedgerEntry) -> Row:
    row = {name: getattr(entry, name) for name in _ENTRY}
    return row | {"at": _date(entry.at), "amount": as_credits(entry.amount)}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _text(text: str) -> str:
    """Bytes of an argument that are not UTF-8 become U+FFFD."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _micro(text: str) -> int:
    try:
        micro = Decimal(text) * MICRO
        if abs(micro) <= MOST_MICRO and micro == int(micro):
            return int(micro)
    except ArithmeticError:
        pass
    raise argparse.ArgumentTypeError("must be like 1234.5, with at most 6 decimals, up to 1e12")


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,15}", text):
        raise argparse.ArgumentTypeError("must be a whole number")
    return int(text)


def _seconds(text: str) -> int:
    if not (match := re.fullmatch("([0-9]{1,9}) ?([smhdw])", text)):
        raise argparse.ArgumentTypeError(
            "must be a whole number and a unit: 90s, 15m, 12h, 30d, 1w"
        )
    return int(match[1]) * _UNITS[match[2]]


def _time(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            "must be like 2026-01-31 or 2026-01-31T09:00+01:00"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
