"""The flags of `volery bench feather`."""

import argparse
from pathlib import Path

from volery.bench.flags import ANY_MODEL, add_plot_flag, bench_command, load, show
from volery.bench.workloads.synthetic import FEATHER
from volery.common.options import Commands
from volery.protos.api.errors import SetupError

_PARTS = {
    **FEATHER,
    "gsm8k": "4 groups of 8 real 4-shot prompts; runs if --gsm8k is given",
    "sweep": "2 to 8 groups, with 128 and 512 shared tokens",
    "scheduler": "the cost of the tree, and of a step's scheduling",
}


def register(kinds: Commands) -> None:
    parser = bench_command(kinds, "feather", "ways of forming batches, on the bare engine", _PARTS)
    parser.add_argument("model", nargs="?", help=ANY_MODEL)
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K's train.jsonl")
    add_plot_flag(parser, "volery-feather.png")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    if "gsm8k" in (args.only or ()) and not args.gsm8k:
        raise SetupError("the gsm8k part needs its file: --gsm8k FILE")

    from volery.bench.suites.feather.suite import as_table, plot, run_benchmark

    name, model, _ = load(args.model)
    if args.gsm8k and model.tokenizer is None:
        raise SetupError("--gsm8k needs a model with a tokenizer; name one")
    on_gpu = model.decoder.on_gpu
    parts = args.only or [part for part in _PARTS if on_gpu or not part.startswith("paper")]
    report = run_benchmark(model, parts, args.gsm8k if "gsm8k" in parts else None, args.scale)
    show(args, {"model": name} | report, as_table)
    if report["workloads"] or "sweep" in report:
        plot(report, args.plot)
