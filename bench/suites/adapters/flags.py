"""The flags of `volery bench adapters`."""

import argparse

from volery.bench.flags import ANY_MODEL, add_quantization_flag, load, show, within
from volery.common.options import Commands
from volery.workers.options import MOST_LORA_RANK


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("adapters", help="what a batch that mixes LoRA adapters costs")
    parser.add_argument("model", nargs="?", help=ANY_MODEL)
    parser.add_argument("--adapters", type=within(int, 256), default=8, metavar="N")
    parser.add_argument("--rank", type=within(int, MOST_LORA_RANK), default=16)
    parser.add_argument("--rounds", type=within(int, 1000), default=5, help="reports the median")
    parser.add_argument("--scale", type=within(float, 1), default=1, help="shrinks every length")
    parser.add_argument("--json", action="store_true")
    add_quantization_flag(parser, "of the base")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from volery.bench.suites.adapters.suite import as_table, run_benchmark

    name, model, _ = load(args.model, quantization=args.quantization)
    report = run_benchmark(model, args.adapters, args.rank, args.rounds, args.scale)
    show(args, {"model": name, "quantization": args.quantization} | report, as_table)
