"""The flags of `volery bench restart`."""

import argparse
from pathlib import Path

from volery.bench.flags import show, within
from volery.bench.suites.restart.suite import as_table, run_benchmark
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("restart", help="a first token from the disk tier, after a restart")
    add = parser.add_argument
    add("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    add("--tokens", type=within(int, 10**6), default=2000, metavar="N", help="of each prompt")
    add("--rounds", type=within(int, 1000), default=5, help="reports the median")
    add("--folder", type=Path, help="on the disk to measure (default: that for temporary files)")
    add("--json", action="store_true")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    show(args, run_benchmark(args.model, args.tokens, args.rounds, args.folder), as_table)
