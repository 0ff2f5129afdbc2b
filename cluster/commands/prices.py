"""`volery prices`: what tokens cost, in credits for a million."""

import argparse
from functools import partial

from volery.cluster.commands.admin import AdminCall, admin_command, micro, text
from volery.cluster.commands.rows import print_csv, print_json, print_table
from volery.common.options import Commands
from volery.protos import admin_pb2 as pb
from volery.protos.api.money import as_credits

_AMOUNTS = {
    "prompt": "for a million prompt tokens",
    "cached": "for a million of them that come from the prefix cache (default: as --prompt)",
    "output": "for a million output tokens",
}


def register(commands: Commands) -> None:
    parser = commands.add_parser("prices", help="set what tenants pay for tokens")
    command = partial(admin_command, parser.add_subparsers(required=True, metavar="ACTION"))
    change = command("set", "set a price, or change some of its amounts", _set)
    for name, help in _AMOUNTS.items():
        change.add_argument(f"--{name}", type=micro, metavar="CREDITS", help=help)
    change.add_argument("--force", action="store_true", help="even if the name is not served now")
    for each in (change, command("remove", "remove a price", _remove)):
        each.add_argument("model", nargs="?", default="", type=text, help="a model or an adapter")
        each.add_argument("--pipeline", default="", type=text, metavar="NAME")
    command("list", "list the prices", _list, csv=True, for_tenants=True)


def _set(call: AdminCall, args: argparse.Namespace) -> None:
    amounts = {name: getattr(args, name) for name in _AMOUNTS}
    price = pb.Price(model=args.model, pipeline=args.pipeline, **amounts)
    _show(call("SetPrice", pb.SetPriceRequest(price=price, force=args.force)), args)


def _remove(call: AdminCall, args: argparse.Namespace) -> None:
    request = pb.RemovePriceRequest(model=args.model, pipeline=args.pipeline)
    _show(call("RemovePrice", request), args)


def _list(call: AdminCall, args: argparse.Namespace) -> None:
    _show(call("ListPrices", pb.ListPricesRequest()), args)


def _show(reply: pb.Prices, args: argparse.Namespace) -> None:
    rows = [
        {
            "model": x.model,
            "pipeline": x.pipeline,
            "prompt": as_credits(x.prompt),
            "cached": as_credits(x.cached if x.HasField("cached") else x.prompt),
            "output": as_credits(x.output),
        }
        for x in reply.prices
    ]
    if args.json:
        print_json({"prices": rows})
    else:
        show = print_csv if getattr(args, "csv", False) else print_table
        show(["model", "pipeline", *_AMOUNTS], rows)
