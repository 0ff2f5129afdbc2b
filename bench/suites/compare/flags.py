"""The flags of `volery bench compare`."""

import argparse
import contextlib
import json
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

from volery.bench.baselines.library_host import KV_TOKENS, LIBRARIES
from volery.bench.flags import (
    add_plot_flag,
    add_quantization_flag,
    bench_command,
    load,
    show,
    within,
)
from volery.bench.harness.child import served
from volery.bench.workloads.synthetic import WORKLOADS, Generation
from volery.common.hub import SMALL_MODEL, find_model
from volery.common.options import Commands
from volery.workers.options import EngineOptions

_NAMES = "chat", "shared", "rank", "beam", "single"


def register(kinds: Commands) -> None:
    parts = {name: WORKLOADS[name].__doc__ for name in _NAMES}
    parts["scaling"] = "ten times the requests, and ten times the context"
    text = "a cluster of one worker beside transformers and other servers"
    parser = bench_command(kinds, "compare", text, parts)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    text = "an OpenAI-compatible server of the same model; may be repeated"
    parser.add_argument("--peer", action="append", type=_peer, metavar="NAME=URL", help=text)
    text = (
        f"{' or '.join(LIBRARIES)}, with the Python that has it; may be repeated. "
        "With --quantization, it has 8-bit weights"
    )
    parser.add_argument(
        "--library", action="append", type=_library, metavar="NAME=PYTHON", help=text
    )
    parser.add_argument("--no-transformers", action="store_true", help="it takes the longest")
    parser.add_argument("--rounds", type=within(int, 1000), default=3, help="reports the median")
    parser.add_argument(
        "--seed", type=int, help="of the tokens (default: new, so no cache has them)"
    )
    parser.add_argument(
        "--kv-dtype", choices=("auto", "float16", "int8"), default="auto", help="Volery's"
    )
    add_quantization_flag(parser)
    add_plot_flag(parser, "volery-compare.png")
    parser.set_defaults(run=_run)


def _peer(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not (name and url.startswith(("http://", "https://"))) or name.startswith("volery"):
        raise argparse.ArgumentTypeError("must be NAME=http://HOST:PORT, with a name of its own")
    return name, url


def _library(text: str) -> tuple[str, Path]:
    name, _, python = text.partition("=")
    if name not in LIBRARIES:
        raise argparse.ArgumentTypeError(f"must be NAME=PYTHON, and NAME {' or '.join(LIBRARIES)}")
    if not (found := shutil.which(Path(python).expanduser())):
        raise argparse.ArgumentTypeError(f"{python!r} is not a program")
    return name, Path(found)


def _run(args: argparse.Namespace) -> None:
    from volery.bench.baselines import on_library
    from volery.bench.baselines.on_server import Server
    from volery.bench.harness import on_pipelines
    from volery.bench.suites.compare import suite

    peers: list[suite.Peer] = [Server(*peer) for peer in args.peer or ()]
    name, model, peer = load(args.model, quantization=args.quantization)
    lossy = {"kv_dtype": args.kv_dtype, "quantization": args.quantization}
    # Answers to random tokens repeat themselves, so speculation would flatter Volery.
    options: dict[str, Any] = {"kv_tokens": KV_TOKENS, "speculate": "off"} | lossy
    comparison = suite.Comparison(
        model, EngineOptions(**options), None if args.no_transformers else peer(), args.scale
    )
    names, seed = (
        args.only or [*_NAMES, "scaling"],
        secrets.randbits(32) if args.seed is None else args.seed,
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as libraries:
        for library, python in args.library or ():
            started = on_library.started(library, python, find_model(name), bool(args.quantization))
            peers.append(libraries.enter_context(started))
        files = []
        for each in set(names) & WORKLOADS.keys():
            if not isinstance(work := comparison.work(each, 0), Generation):
                files.append(file := Path(folder) / f"{each}.yaml")
                file.write_text(json.dumps(on_pipelines.pipeline_file(work)))
        settings = {"model": name, "workers": 1} | options
        with served(settings | {"pipelines": list(map(str, files)), "compile": "wait"}) as child:
            report = comparison.run(child.address, peers, names, args.rounds, seed)
    show(args, {"model": name, "seed": seed} | lossy | report, suite.as_table)
    if report["workloads"]:
        suite.plot(report, args.plot)
