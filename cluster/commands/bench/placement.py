"""`volery bench placement`."""

import argparse

from volery.bench.placing import as_table, run_benchmark
from volery.cluster.commands import Commands
from volery.cluster.commands.bench.common import show, within


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("placement", help="the router's time and memory for placing requests")
    parser.add_argument("--scale", type=within(float, 1), default=1, help="shrinks every size")
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    show(args, run_benchmark(args.scale), as_table)
