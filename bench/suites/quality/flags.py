"""The flags of `volery bench quality`."""

import argparse
from pathlib import Path
from typing import Any

from volery.bench.flags import bench_command, show, within
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands

_MOST_TEXT_BYTES = 64 << 20
_SETTINGS: dict[str, dict[str, Any]] = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "kv-float16": {"kv_dtype": "float16"},
    "kv-int8": {"kv_dtype": "int8"},
}


def register(kinds: Commands) -> None:
    parts = {
        name: " ".join(f"--{key.replace('_', '-')} {x}" for key, x in settings.items())
        for name, settings in _SETTINGS.items()
    }
    parser = bench_command(
        kinds, "quality", "what each lossy setting does to a model's answers", parts
    )
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    parser.add_argument(
        "--text", type=Path, required=True, metavar="FILE", help="plain text, up to 64 MiB"
    )
    text = "also a published quantisation of the model; may be repeated"
    parser.add_argument("--checkpoint", action="append", default=[], metavar="MODEL", help=text)
    text = "how many windows of 512 tokens are read, if the text has so many (default: 16)"
    parser.add_argument("--windows", type=within(int, 100_000), default=16, help=text)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from volery.bench.suites.quality import suite
    from volery.common.userfiles import read_text

    text = read_text(args.text, _MOST_TEXT_BYTES)
    names = args.only or ([] if args.checkpoint else _SETTINGS)
    variants = {name: (args.model, _SETTINGS[name]) for name in names}
    variants |= {name: (name, {}) for name in args.checkpoint}
    report = suite.run(args.model, variants, text, args.windows, args.scale)
    show(args, report, suite.as_table)
