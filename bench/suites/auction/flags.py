"""The flags of `volery bench auction`."""

import argparse

from volery.bench.flags import add_plot_flag, bench_command, show
from volery.bench.suites.auction.suite import as_table, plot, run_benchmark
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands

_PARTS = {
    "simulated": "five orders on 4 overloaded workers, under four kinds of cache pressure",
    "live": "the same on one real worker, tight and resident",
    "budgets": "four autobidders over a period, simulated",
    "pricing": "the time to order and price large rounds",
}


def register(kinds: Commands) -> None:
    parser = bench_command(kinds, "auction", "the auction beside other orders", _PARTS)
    parser.add_argument(
        "model", nargs="?", default=SMALL_MODEL, help=f"for `live` (default: {SMALL_MODEL})"
    )
    add_plot_flag(parser, "volery-auction.png")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    show(args, report := run_benchmark(args.only or _PARTS, args.model, args.scale), as_table)
    if "budgets" in report:
        plot(report, args.plot)
