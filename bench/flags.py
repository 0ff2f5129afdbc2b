"""The flags and steps that the benchmarks share."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands
from volery.workers.options import EngineOptions

if TYPE_CHECKING:
    from volery.workers.models.loader import Model

ANY_MODEL = f"`random` has Qwen3-0.6B's shape (default: that on a GPU, {SMALL_MODEL} on a CPU)"


def bench_command(
    kinds: Commands, name: str, help: str, parts: Mapping[str, object]
) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        name,
        help=help,
        epilog="parts:\n" + "\n".join(f"  {part:11}{text}" for part, text in parts.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=parts, metavar="PART")
    parser.add_argument("--scale", type=within(float, 1), default=1, help="shrinks every length")
    parser.add_argument("--json", action="store_true")
    return parser


def within(kind: Callable[[str], float], most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most {most}")
        return value

    return number


def add_plot_flag(parser: argparse.ArgumentParser, default: str) -> None:
    """The file is checked before the run, which may be long."""

    def picture(text: str) -> Path:
        file = Path(text)
        writable = file.parent.is_dir() and os.access(
            file if file.exists() else file.parent, os.W_OK
        )
        if file.suffix not in (".png", ".svg", ".pdf") or not writable or file.is_dir():
            raise argparse.ArgumentTypeError(
                f"{file} must be a .png, .svg or .pdf that can be written"
            )
        return file

    parser.add_argument(
        "--plot", type=picture, default=default, metavar="FILE", help=f"default: {default}"
    )


def progress(title: str, total: int) -> Callable[[int], None]:
    """Call it with each count. It writes a line for each tenth, to standard error."""

    def tell(done: int) -> None:
        if 10 * done // total > 10 * (done - 1) // total:
            print(f"{title}: {done:,} of {total:,} requests", file=sys.stderr, flush=True)

    return tell


def add_quantization_flag(parser: argparse.ArgumentParser, help: str = "Volery's") -> None:
    parser.add_argument("--quantization", choices=("int8", "int4", "fp8"), help=help)


def load(name: str | None, **options: Any) -> tuple[str, "Model", Callable[[], Any]]:
    """The model's name, the model, and a way to get it for transformers."""
    from volery.bench.baselines import on_transformers
    from volery.bench.workloads import models
    from volery.workers.models.loader import choose_device, load_model

    device = choose_device(EngineOptions())
    name = name or ("random" if device.type == "cuda" else SMALL_MODEL)
    if shape := models.RANDOM_MODELS.get(name):
        peer, model = models.random_checkpoint(shape, device, **options)
        return name, model, lambda: peer
    model = load_model(name, EngineOptions(**options))
    return name, model, cache(partial(on_transformers.load, name, model.decoder.kernels))


def show(
    args: argparse.Namespace, report: dict[str, Any], as_table: Callable[[Any], Table]
) -> None:
    if args.json:
        print(json.dumps(report))
    else:
        Console().print(as_table(report))
