"""`volery bench`."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from volery.bench import gpu
from volery.bench.rates import Limits
from volery.bench.workloads import WORKLOADS, Draws, beam, rank, service
from volery.cluster.commands import Commands
from volery.cluster.commands.demo import MODEL
from volery.cluster.commands.serve import running
from volery.cluster.settings import Settings
from volery.protos.errors import SetupError
from volery.workers.engine.options import EngineOptions

if TYPE_CHECKING:
    from volery.workers.engine.startup import Model

_PIPELINE_PARTS = {make.__name__: make.__doc__ for make in (rank, beam, service)} | {
    "memory": "1,000 requests of mixed sizes"
}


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
    engine.set_defaults(run=_engine)

    pipelines = kinds.add_parser(
        "pipelines",
        help="ranking and beam search beside transformers, and under load",
        epilog="parts:\n" + "\n".join(f"  {n:10}{text}" for n, text in _PIPELINE_PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    pipelines.add_argument(
        "model",
        nargs="?",
        help=f"`random` has Qwen3-0.6B's shape (default: that on a GPU, {MODEL} on a CPU)",
    )
    pipelines.add_argument("--only", nargs="+", choices=_PIPELINE_PARTS, metavar="PART")
    pipelines.add_argument("--precision", choices=("full", "fp8"), default="full")
    pipelines.add_argument(
        "--workers",
        type=_within(int, 1024),
        help="start a cluster of so many, and measure `service` from a client, on text",
    )
    for name, text in (("mean_ms", "limit"), ("p99_ms", "limit"), ("seconds", "of each trial")):
        default = getattr(Limits(), name)
        flag, text = f"--{name.replace('_', '-')}", f"{text}, for `service` (default: {default})"
        pipelines.add_argument(flag, type=_within(float, 1e6), default=default, help=text)
    pipelines.set_defaults(run=_pipelines)

    for parser, rounds in ((engine, 1), (pipelines, 3)):
        parser.add_argument(
            "--rounds", type=_within(int, 1000), default=rounds, help="reports the median"
        )
        parser.add_argument(
            "--scale", type=_within(float, 1), default=1, help="shrinks every length"
        )
        parser.add_argument("--json", action="store_true")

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


def _pipelines(args: argparse.Namespace) -> None:
    from volery.bench import models, on_transformers
    from volery.bench.pipelines import PipelineBench, as_table
    from volery.workers.engine.startup import choose_device, load_model

    device, limits = choose_device(EngineOptions()), Limits(args.mean_ms, args.p99_ms, args.seconds)
    name = args.model or ("random" if device.type == "cuda" else MODEL)
    peer: Callable[[], Any]
    if name == "random":
        if args.workers:
            raise SetupError("a cluster needs a model with a tokenizer; name one")
        peer = cache(partial(models.random_peer, models.QWEN3_0_6B, device))
        model = models.model_of(peer(), models.QWEN3_0_6B)
    else:
        model = load_model(name, EngineOptions())
        peer = cache(partial(on_transformers.load, name, model.decoder.kernels))

    parts = set(args.only or _PIPELINE_PARTS)
    bench = PipelineBench(model, args.scale, args.precision)
    report = bench.run(parts - {"service"} if args.workers else parts, peer, args.rounds, limits)
    if args.workers and "service" in parts:
        report["service"] = _service_on_cluster(args, name, model, limits, bench.flops)
    if args.json:
        print(json.dumps({"model": name} | report))
    else:
        Console().print(as_table(report))


def _service_on_cluster(
    args: argparse.Namespace, name: str, model: "Model", limits: Limits, flops: float
) -> dict[str, Any]:
    """`flops` is the ceiling of one GPU, or of all the CPU's cores."""
    from volery.bench.on_cluster import ClusterLoad, as_text
    from volery.bench.on_pipelines import pipeline_file
    from volery.bench.pipelines import under_load

    config = model.decoder.config
    work = service(Draws(config.vocab_size, 0, args.scale))
    flops *= args.workers if model.decoder.kernels.device.type == "cuda" else 1
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        (file := Path(folder) / "bench.yaml").write_text(
            json.dumps(pipeline_file(work, args.precision))
        )
        settings = Settings(
            model=name,
            pipelines=(str(file),),
            pipelines_only=True,
            workers=args.workers,
            grpc_port=0,
        )
        with running(settings, sys.stderr) as cluster:
            load = ClusterLoad(cluster.address, "bench", as_text(work, model.tokenizer))
            with contextlib.closing(load):
                report = under_load(load, limits, work, config, flops)
    form = cluster.status.workers[0].pipelines[0].form
    return {"form": form, "measured": f"by a client of {args.workers} worker(s), on text"} | report
