"""`volery bench`."""

import argparse
import json
from collections.abc import Callable

from rich.console import Console

from volery.bench import gpu
from volery.bench.workloads import WORKLOADS
from volery.cluster.commands import Commands
from volery.cluster.commands.demo import MODEL


def register(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="measure speed and memory")
    kinds = bench.add_subparsers(required=True, metavar="KIND")

    engine = kinds.add_parser(
        "engine",
        help="the engine beside transformers and static batching",
        epilog="workloads:\n" + "\n".join(f"  {n:10}{w.__doc__}" for n, w in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    engine.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    engine.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD")
    engine.add_argument("--rounds", type=_within(int, 1000), default=1, help="reports the median")
    engine.add_argument("--scale", type=_within(float, 1), default=1, help="shrinks every length")
    engine.add_argument("--json", action="store_true")
    engine.set_defaults(run=_engine)

    on_gpu = kinds.add_parser("gpu", help="check and time every GPU path, in under 8 minutes")
    gpu.add_flags(on_gpu)
    on_gpu.set_defaults(run=gpu.run)


def _within(kind: Callable[[str], float], most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most}")
        return value

    return number


def _engine(args: argparse.Namespace) -> None:
    from volery.bench.engine import as_table, run_benchmark

    report = run_benchmark(args.model, args.only or list(WORKLOADS), args.rounds, args.scale)
    if args.json:
        print(json.dumps(report))
    else:
        Console().print(as_table(report))
