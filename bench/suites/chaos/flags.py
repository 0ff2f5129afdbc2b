"""The flags of `volery bench chaos`."""

import argparse
from typing import Any

import uvloop

from volery.bench.flags import show, within
from volery.bench.harness.child import Child, add_cluster_flags, served, settings_of
from volery.bench.suites.chaos import suite
from volery.client import AsyncClient
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("chaos", help="kill and pause workers, and check every answer")
    parser.add_argument("--requests", type=within(int, 10**6), default=1000, metavar="N")
    parser.add_argument("--kills", type=within(int, 1000), default=10, metavar="N")
    parser.add_argument("--pauses", type=int, choices=range(10), default=1, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    add_cluster_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    async def run(child: Child) -> dict[str, Any]:
        async with AsyncClient(child.address) as client:
            plan = args.requests, args.kills, args.pauses, args.seed
            return await suite.Chaos(client, child.process).run(*plan)

    with served(settings_of(args)) as child:
        report = uvloop.run(run(child))
    show(args, report, suite.as_table)
    return int(bool(report["lost"] or report["wrong"] or not report["idle_after"]))
