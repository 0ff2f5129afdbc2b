"""The flags of `volery bench overload`."""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console

from volery.bench.flags import within
from volery.bench.harness.child import add_cluster_flags, served, settings_of
from volery.bench.harness.tenants import add_tenants
from volery.bench.suites.overload import flood
from volery.common.options import Commands

Report = dict[str, Any]

_QUEUE = 32  # for each worker: a few seconds of a CPU's work
_PARTS = {
    "flood": "many times the requests that a cluster can serve",
    "limits": "beside a stream, the worst input for each limit, and one just past it",
    "memory": "memory over requests that share no prompt, salt or schema",
}


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("overload", help="offer a cluster more than it can take")
    flag = parser.add_argument
    flag("--only", nargs="+", choices=_PARTS, metavar="PART", help=_parts_help())
    flag("--seconds", type=within(float, 3600), default=300, help="of the flood")
    flag("--factor", type=within(float, 100), default=10, help="times the capacity, in the flood")
    flag("--cases", type=_pattern, default="", metavar="REGEX", help="only these cases of `limits`")
    flag("--requests", type=within(int, 10**6), default=20_000, metavar="N", help="for `memory`")
    add_cluster_flags(parser)
    parser.set_defaults(run=_run)


def _parts_help() -> str:
    return "; ".join(f"{part}: {text}" for part, text in _PARTS.items())


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(args: argparse.Namespace) -> int:
    from volery.bench.suites.overload import limits, memory

    parts = set(args.only or _PARTS)
    report = _flood(args) if "flood" in parts else {}
    tables = [flood.as_table(report)] if report else []
    if parts - {"flood"}:
        report |= _on_a_small_model(args, parts)
    for part, as_table in (("limits", limits.as_table), ("memory", memory.as_table)):
        if part in report:
            tables.append(as_table(report[part]))
    if args.json:
        print(json.dumps(report))
    else:
        Console().print(*tables)
    tried = report.get("limits")
    return int(bool(tried and (tried["wrong"] or not tried["all_lived"])))


def _flood(args: argparse.Namespace) -> Report:
    with served(settings_of(args) | {"max_queue": _QUEUE}) as child:
        load = flood.Overload(child.address, child.process, _QUEUE * args.workers)
        return uvloop.run(load.run(args.seconds, args.factor))


def _on_a_small_model(args: argparse.Namespace, parts: set[str]) -> Report:
    from volery.bench.suites.overload.cluster import TENANTS, small_cluster
    from volery.bench.suites.overload.limits import run_limits
    from volery.bench.suites.overload.memory import run_memory
    from volery.bench.suites.overload.raw_client import RawClient

    report = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        served(small_cluster(args.model, Path(folder))) as child,
    ):
        stream_key, *keys = add_tenants(child, 1 + TENANTS).values()
        client = RawClient(child.address, child.http_port, [*keys, child.admin_key])
        if "memory" in parts:  # first, since the other part leaves the heap with room to spare
            report["memory"] = run_memory(client, child.process, args.requests)
        if "limits" in parts:
            report["limits"] = run_limits(client, stream_key, child.process, args.cases)
    return report
