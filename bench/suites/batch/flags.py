"""The flags of `volery bench batch`."""

import argparse

from volery.bench.flags import show, within
from volery.bench.suites.batch.suite import Shape, as_table, run_benchmark
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands

_HELP = {
    "tasks": "each has its own worked examples",
    "rows_per_task": "each asks one question",
    "shots": "worked examples in a prompt",
    "output_tokens": "of each row",
    "concurrency": "rows in flight",
    "kv_tokens": "the worker's pool",
}


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("batch", help="`volery batch` on few-shot rows, against file order")
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    for name, default in Shape()._asdict().items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=within(int, 10**8),
            default=default,
            metavar="N",
            help=f"{_HELP[name]} (default: {default})",
        )
    parser.add_argument("--json", action="store_true")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    shape = Shape(**{name: getattr(args, name) for name in Shape._fields})
    show(args, run_benchmark(args.model, shape), as_table)
