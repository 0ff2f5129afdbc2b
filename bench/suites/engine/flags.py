"""The flags of `volery bench engine`."""

import argparse

from volery.bench.flags import bench_command, show, within
from volery.bench.workloads.synthetic import WORKLOADS
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parts = {name: make.__doc__ for name, make in WORKLOADS.items()}
    parser = bench_command(
        kinds, "engine", "the engine beside transformers and static batching", parts
    )
    parser.add_argument(
        "model",
        nargs="?",
        default=SMALL_MODEL,
        help=f"default: {SMALL_MODEL}; random-hybrid has Qwen3.5-0.8B's shape",
    )
    parser.add_argument("--rounds", type=within(int, 1000), default=1, help="reports the median")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from volery.bench.suites.engine.suite import as_table, run_benchmark

    report = run_benchmark(args.model, args.only or list(WORKLOADS), args.rounds, args.scale)
    show(args, report, as_table)
