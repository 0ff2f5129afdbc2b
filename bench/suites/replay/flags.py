"""The flags of `volery bench replay`."""

import argparse
import asyncio
import os
from typing import Any

from volery.bench.flags import progress, show, within
from volery.bench.harness.child import served
from volery.bench.harness.routers import one_for_each
from volery.bench.suites.replay.suite import Replay, as_table
from volery.bench.trace_flags import WORKLOADS, add_trace_flags, chosen_trace
from volery.bench.workloads.traces import Trace
from volery.client import AsyncClient
from volery.client.errors import reaching
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands
from volery.protos.api.errors import SetupError


def register(kinds: Commands) -> None:
    parser = kinds.add_parser(
        "replay",
        help="send a trace to a live cluster",
        epilog=WORKLOADS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    whole = within(int, 10**9)
    add_trace_flags(parser)
    parser.add_argument("--block-tokens", type=whole, default=16, metavar="N",
                        help="shrink blocks to this, and outputs alike (default: 16)")  # fmt: skip
    pace = parser.add_mutually_exclusive_group()
    pace.add_argument("--concurrency", type=whole, default=8, metavar="N",
                      help="requests or conversations that are open (default: 8)")  # fmt: skip
    pace.add_argument(
        "--rate", type=within(float, 1e6), help="keep the trace's timing, at so many requests/s"
    )
    parser.add_argument("--address", metavar="HOST:PORT", help="default: start a cluster")
    parser.add_argument("--json", action="store_true")
    own = parser.add_argument_group("for a cluster that it starts")
    own.add_argument("model", nargs="?", help=f"default: {SMALL_MODEL}")
    own.add_argument("--workers", type=whole, metavar="N", help="default: 2")
    own.add_argument(
        "--kv-tokens",
        type=whole,
        metavar="N",
        help="default: the workers' pools together hold the trace's working set",
    )
    own.add_argument("--compare", action="append", default=[], metavar="KEY=VALUE,...",
                     help="also run with these settings: placement=round-robin")  # fmt: skip
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    trace = chosen_trace(args).scaled(args.block_tokens)
    concurrency = None if args.rate else args.concurrency
    if args.rate:
        trace = trace.stretched(len(trace.rows) / args.rate)
    if args.address:
        if args.model or args.workers or args.kv_tokens or args.compare:
            raise SetupError("with --address the cluster's settings are its own: give none here")
        runs = [_replay(args.address, args.address, trace, concurrency)]
    else:
        workers = args.workers or 2
        pool = args.kv_tokens or max(trace.working_set // workers, 2 * trace.longest)
        base = {"model": args.model or SMALL_MODEL, "workers": workers, "kv_tokens": pool}
        base["speculate"] = "off"  # answers to random tokens are easy to guess
        clusters = {"default": base} | {text: base | _pairs(text) for text in args.compare}
        for settings in clusters.values():
            args.check_settings(settings)
        runs = []
        for name, settings in clusters.items():
            with served(settings) as child:
                run = _replay(name, child.address, trace, concurrency)
                runs.append(run | {"settings": settings})
    show(args, {"working_set_tokens": trace.working_set, "runs": runs}, as_table)


def _pairs(text: str) -> dict[str, str]:
    pairs = [pair.strip().partition("=") for pair in text.split(",")]
    if not all(key and value for key, _, value in pairs):
        raise SetupError(f"--compare takes KEY=VALUE, with commas between several, not {text!r}")
    return {key.replace("-", "_"): value for key, _, value in pairs}


def _replay(name: str, address: str, trace: Trace, concurrency: int | None) -> dict[str, Any]:
    async def run() -> dict[str, Any]:
        key = os.environ.get("VOLERY_API_KEY")
        async with one_for_each(lambda: AsyncClient(address, key, retry_s=0)) as clients:
            replay = Replay([*clients.values()], trace, concurrency)
            return await replay.run(progress(name, len(trace.rows)))

    with reaching(address):
        return {"cluster": name} | asyncio.run(run())
