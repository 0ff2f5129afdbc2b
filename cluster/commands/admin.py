"""What `volery tenants` and `volery prices` share: calling the admin service, and its amounts."""

import argparse
import os
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from volery.client.connection import open_channel
from volery.client.errors import as_volery_error, reaching
from volery.client.requests import metadata
from volery.cluster.commands.query import add_connection_flags, tls_of
from volery.cluster.home import admin_key, find_admin_key
from volery.common.options import Commands
from volery.protos.admin_pb2_grpc import AdminStub
from volery.protos.api.money import MICRO, MOST_MICRO

AdminCall = Callable[[str, Any], Any]  # a method's name and its request


def admin_command(
    actions: Commands,
    name: str,
    help: str,
    action: Callable[[AdminCall, argparse.Namespace], None],
    *,
    csv: bool = False,
    for_tenants: bool = False,
) -> argparse.ArgumentParser:
    def run(args: argparse.Namespace) -> None:
        key = metadata(_readers_key(args) if for_tenants else admin_key())
        with (
            open_channel(args.address, tls_of(args)) as channel,
            reaching(args.address),
            as_volery_error(),
        ):
            stub = AdminStub(channel)
            action(lambda method, request: getattr(stub, method)(request, metadata=key), args)

    parser = actions.add_parser(name, help=help)
    add_connection_flags(parser)
    if for_tenants:
        parser.add_argument("--api-key", help="default: the admin key, or VOLERY_API_KEY")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true")
    if csv:
        form.add_argument("--csv", action="store_true", help="safe to open in a spreadsheet")
    parser.set_defaults(run=run)
    return parser


def _readers_key(args: argparse.Namespace) -> str | None:
    """Whoever names no tenant asks as one, if they have a key."""
    own = os.environ.get("VOLERY_API_KEY")
    if args.api_key:
        return str(args.api_key)
    return (find_admin_key() or own) if getattr(args, "name", "") else (own or find_admin_key())


def text(argument: str) -> str:
    """Bytes that are not UTF-8 become U+FFFD."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def micro(credits: str) -> int:
    try:
        amount = Decimal(credits) * MICRO
        if abs(amount) <= MOST_MICRO and amount == int(amount):
            return int(amount)
    except ArithmeticError:
        pass
    raise argparse.ArgumentTypeError("must be like 1234.5, with at most 6 decimals, up to 1e12")
