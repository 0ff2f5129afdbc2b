"""`volery tenants`: the admin service on the command line. Amounts are in credits."""

import argparse
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

from volery.cluster.commands.admin import AdminCall, admin_command, micro, text
from volery.cluster.commands.rows import print_csv, print_json, print_table
from volery.common.options import Commands
from volery.common.spreadsheets import Row
from volery.common.statements import (
    BALANCES,
    COLUMNS,
    TERMS,
    overview,
    parse_time,
    table,
    tenant_row,
)
from volery.protos import admin_pb2 as pb
from volery.protos.api.errors import SetupError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_TENANT = [
    *("name", "balance", "budget", "period_s", "default_bid", "max_running", "tokens_per_minute"),
    *("isolated", "renews", "keys", "requests_per_minute", "quota", "used_tokens", "unpaid"),
]


def register(commands: Commands) -> None:
    parser = commands.add_parser("tenants", help="manage tenants, their keys and their credit")
    command = partial(admin_command, parser.add_subparsers(required=True, metavar="ACTION"))
    add = command("add", "add a tenant, and print its API key", _add)
    change = command("set", "change a tenant's terms; 0 is none", _set)
    command("list", "list the tenants", _list, csv=True)
    credit = command("credit", "add to a balance, or take from it", _credit)
    key = command("key", "print a further API key", _key)
    revoke = command("revoke", "revoke a tenant's keys", _revoke)
    for each in (add, change, credit, key, revoke):
        each.add_argument("name", type=text)
    add.add_argument("--balance", type=micro, default=0, metavar="CREDITS")
    for each in (add, change):
        flag = each.add_argument
        flag("--budget", type=micro, metavar="CREDITS", help="topped up to this each period")
        flag("--quota", type=_count, metavar="TOKENS", help="most tokens in each period")
        flag("--period", type=_seconds, dest="period_s", metavar="30d", help="in s, m, h, d or w")
        flag("--default-bid", type=micro, metavar="CREDITS")
        flag("--max-running", type=_count, metavar="N", help="most open requests")
        flag("--tokens-per-minute", type=_count, metavar="N")
        flag("--requests-per-minute", type=_count, metavar="N")
        flag("--isolated", action=argparse.BooleanOptionalAction, help="share no cached prefixes")
    credit.add_argument("amount", type=micro, metavar="CREDITS")
    credit.add_argument("--note", default="", help="shown in the statement")
    revoke.add_argument("--key-id", metavar="ID", help="only this one, as `list` shows it")

    about = "what a tenant has used and paid"
    statement = command("statement", about, _statement, csv=True, for_tenants=True)
    statement.add_argument("name", nargs="?", default="", type=text, help="default: the key's")
    for name in ("--since", "--until"):
        statement.add_argument(name, type=_time, metavar="DATE", help="ISO 8601; UTC by default")
    tables = statement.add_mutually_exclusive_group()
    for name, about in (("usage", "tokens by day"), ("summary", "costs by model and pipeline")):
        about = f"with --csv: {about}, not entries"
        tables.add_argument(f"--{name}", action="store_const", const=name, dest="table", help=about)


def _add(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.AddTenantRequest(name=args.name, terms=_terms(args), balance=args.balance)
    _show(call("AddTenant", request), args)


def _set(call: AdminCall, args: argparse.Namespace) -> None:
    _show(call("SetTerms", pb.SetTermsRequest(name=args.name, terms=_terms(args))), args)


def _credit(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.CreditRequest(name=args.name, amount=args.amount, note=text(args.note))
    _show(call("Credit", request), args)


def _key(call: AdminCall, args: argparse.Namespace) -> None:
    _show(call("AddKey", pb.AddKeyRequest(name=args.name)), args)


def _revoke(call: AdminCall, args: argparse.Namespace) -> None:
    if args.key_id == "":  # as from an unset shell variable; it would mean every key
        raise SetupError("--key-id is empty")
    _show(call("Revoke", pb.RevokeRequest(name=args.name, key_id=text(args.key_id or ""))), args)


def _list(call: AdminCall, args: argparse.Namespace) -> None:
    rows = list(map(tenant_row, call("ListTenants", pb.ListTenantsRequest())))
    if args.json:
        print_json({"tenants": rows})
    else:
        (print_csv if args.csv else print_table)(_TENANT, map(_flat, rows))


def _statement(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.StatementRequest(name=args.name, since=args.since, until=args.until)
    pages: Iterator[pb.StatementPage] = call("Statement", request)
    first = next(pages)
    entries = chain.from_iterable(table(page, "entries") for page in pages)
    if args.json:
        print_json(overview(first) | {"entries": list(entries)})
    elif args.csv and args.table:
        print_csv(COLUMNS[args.table], table(first, args.table))
    elif args.csv:
        print_csv(COLUMNS["entries"], entries)
    else:
        print_table(COLUMNS["entries"], entries)
        for name in ("usage", "summary"):
            print()
            print_table(COLUMNS[name], table(first, name))
        print()
        print_table(BALANCES, [overview(first)["totals"]])
        print()
        print_table([x for x in _TENANT if x != "keys"], [tenant_row(first.tenant)])


def _show(tenant: pb.Tenant, args: argparse.Namespace) -> None:
    if args.json:
        print_json(tenant_row(tenant) | ({"api_key": tenant.new_key} if tenant.new_key else {}))
        return
    print_table(_TENANT, [_flat(tenant_row(tenant))])
    if tenant.new_key:
        print(f"\nAPI key, which is not shown again: {tenant.new_key}")


def _terms(args: argparse.Namespace) -> pb.Terms:
    return pb.Terms(**{name: getattr(args, name) for name in TERMS})


def _flat(tenant: Row) -> Row:
    return tenant | {"keys": " ".join(key["id"] for key in tenant["keys"] if not key["revoked"])}


def _count(argument: str) -> int:
    if not re.fullmatch("[0-9]{1,15}", argument):
        raise argparse.ArgumentTypeError("must be a whole number")
    return int(argument)


def _seconds(argument: str) -> int:
    if not (match := re.fullmatch("([0-9]{1,9}) ?([smhdw])", argument)):
        raise argparse.ArgumentTypeError(
            "must be a whole number and a unit: 90s, 15m, 12h, 30d, 1w"
        )
    return int(match[1]) * _UNITS[match[2]]


def _time(argument: str) -> float:
    try:
        return parse_time(argument)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
