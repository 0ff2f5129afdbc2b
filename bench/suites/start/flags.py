"""The flags of `volery bench start`."""

import argparse

from volery.bench.flags import show, within
from volery.bench.suites.start.suite import as_table, run_benchmark
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("start", help="a warm start, from `volery serve` to its first answer")
    add = parser.add_argument
    add("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    add("--rounds", type=within(int, 1000), default=5, help="reports the median")
    add("--no-warm-up", action="store_true", help="count the first start too")
    add("--json", action="store_true")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    show(args, run_benchmark(args.model, args.rounds, not args.no_warm_up), as_table)
