"""The flags of `volery bench router`."""

import argparse

from volery.bench.flags import show, within
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands
from volery.protos.api.errors import SetupError

_ROUNDS = 5


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("router", help="what gRPC and HTTP cost, with a fake worker")
    parser.add_argument(
        "model", nargs="?", default=SMALL_MODEL, help=f"for its tokenizer ({SMALL_MODEL})"
    )
    parser.add_argument("--scale", type=within(float, 1), default=1, help="shrinks every count")
    parser.add_argument("--step-ms", type=within(float, 1000), default=20, help="between tokens")
    text = "its CPU time for each request, token and cache event, among 256 fake workers"
    parser.add_argument("--costs", action="store_true", help=text)
    text = f"of --costs, which reports the median (default: {_ROUNDS})"
    parser.add_argument("--rounds", type=within(int, 1000), help=text)
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    if args.rounds and not args.costs:
        raise SetupError("--rounds needs --costs")

    from volery.bench.suites.router import suite

    if args.costs:
        report = suite.measure_costs(args.model, args.scale, args.rounds or _ROUNDS)
        show(args, report, suite.costs_as_table)
    else:
        show(args, suite.run_benchmark(args.model, args.scale, args.step_ms / 1e3), suite.as_table)
