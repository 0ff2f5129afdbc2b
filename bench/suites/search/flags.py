"""The flags of `volery bench search`."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.table import Table

from volery.bench.flags import add_quantization_flag, bench_command, show, within
from volery.common.options import Commands
from volery.protos.api.errors import SetupError

_PARTS = {
    "embed": "all-MiniLM-L6-v2 embeds XQuAD's paragraphs, cut at 256 tokens",
    "rerank": "ms-marco-MiniLM-L6-v2 scores a question against 100 of them",
    "nearest": "a million vectors of 384 numbers: a filter, an upsert and a warm load",
    "beam": "the same for a beam search among a million titles",
}


def register(kinds: Commands) -> None:
    parser = bench_command(kinds, "search", "encoders beside their peers, and catalogues", _PARTS)
    parser.add_argument(
        "--xquad", type=Path, metavar="FILE", help="xquad.en.json, for the encoders"
    )
    parser.add_argument("--rounds", type=within(int, 1000), default=5, help="reports the median")
    add_quantization_flag(parser, "of Volery's encoders; OpenVINO's then have 8 bits")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    names = args.only or _PARTS
    of_encoders = [name for name in names if name in ("embed", "rerank")]
    if of_encoders and not (args.xquad and find_spec("sentence_transformers")):
        raise SetupError("the encoders need --xquad FILE, and sentence-transformers installed")
    if args.quantization and find_spec("openvino") and not find_spec("nncf"):
        raise SetupError("OpenVINO needs nncf installed, to be quantised too")

    from volery.bench.suites.search import catalogues, encoders

    report: dict[str, Any] = {
        "scale": args.scale,
        "quantization": args.quantization,
        "encoders": {},
    }
    if of_encoders:
        report |= encoders.run(of_encoders, args.xquad, args.scale, args.rounds, args.quantization)
    report["catalogues"] = {
        name: catalogues.run(name, args.scale, args.rounds)
        for name in names
        if name not in of_encoders
    }
    show(args, report, _as_table)


def _as_table(report: dict[str, Any]) -> Table:
    table = Table("part", "what", "seconds", "ratio", box=None)
    for name, part in report["encoders"].items():
        for row in part["rows"]:
            table.add_row(name, row["contender"], f"{row['seconds']:.2f}", f"{row['ratio']:.2f}x")
    for name, part in report["catalogues"].items():
        for what, seconds in part["seconds"].items():
            ratio = f"{part['filter_ratio']:.2f}x" if what == "filtered search" else ""
            table.add_row(name, what, f"{seconds:.3f}", ratio)
    return table
