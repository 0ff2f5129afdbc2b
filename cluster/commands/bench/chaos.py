"""`volery bench chaos` and `volery bench overload`. Each starts a cluster of its own."""

import argparse
from collections.abc import Callable, Coroutine
from typing import Any

import psutil
import uvloop

from volery.bench import chaos, overload
from volery.client import AsyncClient
from volery.cluster.commands import Commands
from volery.cluster.commands.bench.child import served
from volery.cluster.commands.bench.common import show, within
from volery.cluster.commands.demo import MODEL

_QUEUE = 32  # for each worker: a few seconds of a CPU's work


def register(kinds: Commands) -> None:
    faults = kinds.add_parser("chaos", help="kill and pause workers, and check every answer")
    faults.add_argument("--requests", type=within(int, 10**6), default=1000, metavar="N")
    faults.add_argument("--kills", type=within(int, 1000), default=10, metavar="N")
    faults.add_argument("--pauses", type=int, choices=range(10), default=1, metavar="N")
    faults.add_argument("--seed", type=int, default=0)
    flood = kinds.add_parser("overload", help="offer many times what a cluster can serve")
    flood.add_argument("--seconds", type=within(float, 3600), default=300)
    flood.add_argument("--factor", type=within(float, 100), default=10, help="times the capacity")
    for parser, run in ((faults, _chaos), (flood, _overload)):
        parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
        parser.add_argument("--workers", type=within(int, 64), default=2, metavar="N")
        parser.add_argument("--json", action="store_true")
        parser.set_defaults(run=run)


def _chaos(args: argparse.Namespace) -> int:
    async def run(address: str, cluster: psutil.Process) -> dict[str, Any]:
        async with AsyncClient(address) as client:
            plan = args.requests, args.kills, args.pauses, args.seed
            return await chaos.Chaos(client, cluster).run(*plan)

    show(args, report := _on_a_cluster(args, run), chaos.as_table)
    return int(bool(report["lost"] or report["wrong"] or not report["idle_after"]))


def _overload(args: argparse.Namespace) -> None:
    async def run(address: str, cluster: psutil.Process) -> dict[str, Any]:
        load = overload.Overload(address, cluster, _QUEUE * args.workers)
        return await load.run(args.seconds, args.factor)

    show(args, _on_a_cluster(args, run, max_queue=_QUEUE), overload.as_table)


def _on_a_cluster(
    args: argparse.Namespace,
    run: Callable[[str, psutil.Process], Coroutine[None, None, dict[str, Any]]],
    **settings: object,
) -> dict[str, Any]:
    chosen = {"model": args.model, "workers": args.workers, "kv_tokens": 8192}
    with served(chosen | settings) as (address, process):
        return uvloop.run(run(address, process))
