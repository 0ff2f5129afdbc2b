"""The flags of `volery bench speculation`."""

import argparse
from pathlib import Path

from volery.bench.flags import ANY_MODEL, add_quantization_flag, bench_command, load, show, within
from volery.bench.workloads import chats
from volery.common.options import Commands
from volery.protos.api.errors import SetupError

_PARTS = {
    "edits": chats.edits.__doc__,
    "quotes": chats.quotes.__doc__,
    "mt-bench": "the first turns of MT-Bench, from --mt-bench",
    "compare": "what `bench compare` generates, greedy and sampled: there it must not lose",
}


def register(kinds: Commands) -> None:
    parser = bench_command(kinds, "speculation", "the engine with speculation and without", _PARTS)
    add = parser.add_argument
    add("model", nargs="?", help=ANY_MODEL)
    add("--speculate", default="suffix", metavar="suffix|MODEL", help="default: suffix")
    add("--mt-bench", type=Path, metavar="FILE", help="FastChat's question.jsonl")
    add("--questions", type=within(int, 1000), default=16, metavar="N", help="of it (default: 16)")
    add("--temperature", type=within(float, 2), default=0, help="of the answers (default: 0)")
    add("--rounds", type=within(int, 1000), default=5, help="of `compare` (default: 5)")
    add_quantization_flag(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from volery.bench.suites.speculation.suite import Speculation, as_table

    names = args.only or [x for x in _PARTS if x != "mt-bench" or args.mt_bench]
    if "mt-bench" in names and not args.mt_bench:
        raise SetupError("the part mt-bench needs --mt-bench FILE")
    questions = {"edits": chats.edits(), "quotes": chats.quotes()}
    if args.mt_bench:
        questions["mt-bench"] = chats.mt_bench(args.mt_bench)[: args.questions]
    name, model, _ = load(args.model, quantization=args.quantization)
    bench = Speculation(model, args.speculate, args.scale)
    rows = [bench.answer(x, questions[x], args.temperature) for x in names if x in questions]
    rows += bench.compare(args.rounds) if "compare" in names else []
    settings = {x: getattr(args, x) for x in ("speculate", "temperature", "scale", "quantization")}
    show(args, {"model": name, "machine": bench.machine, "rows": rows} | settings, as_table)
