"""The flags of `volery bench placement`."""

import argparse

from volery.bench.flags import show, within
from volery.bench.suites.placement.suite import as_table, run_benchmark
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("placement", help="the router's time and memory for placing requests")
    parser.add_argument("--scale", type=within(float, 1), default=1, help="shrinks every size")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    show(args, run_benchmark(args.scale), as_table)
