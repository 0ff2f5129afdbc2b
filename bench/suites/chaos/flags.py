"""The flags of `volery bench chaos`."""

import argparse
import signal

import uvloop

from volery.bench.flags import show, within
from volery.bench.harness.child import add_cluster_flags, served, settings_of
from volery.bench.suites.chaos import suite
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("chaos", help="kill routers and workers, and check every answer")
    parser.add_argument("--requests", type=within(int, 10**6), default=1000, metavar="N")
    parser.add_argument(
        "--kills", type=within(int, 1000), default=10, metavar="N", help="of workers"
    )
    parser.add_argument("--pauses", type=int, choices=range(10), default=1, metavar="N")
    parser.add_argument("--routers", type=within(int, 64), default=1, metavar="N")
    text = "default: 5, if there are several routers"
    parser.add_argument("--router-kills", type=within(int, 1000), metavar="N", help=text)
    parser.add_argument("--seed", type=int, default=0)
    add_cluster_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    router_kills = args.router_kills or 5 * (args.routers > 1)
    faults: list[suite.Fault] = [("worker", signal.SIGKILL)] * args.kills
    faults += [("worker", signal.SIGSTOP)] * args.pauses
    faults += [("router", signal.SIGKILL)] * router_kills
    with served(settings_of(args) | {"routers": args.routers} | suite.BACKLOGGED) as child:
        report = uvloop.run(suite.Chaos(child).run(args.requests, faults, args.seed))
    show(args, report, suite.as_table)
    failures = "lost", "wrong", "mischarged", "failed_new_calls"
    return int(any(report[name] for name in failures) or not report["idle_after"])
