"""The flags of `volery bench pipelines`."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from volery.bench.flags import ANY_MODEL, bench_command, load, show, within
from volery.bench.harness.child import served
from volery.bench.harness.rates import Limits
from volery.bench.workloads.synthetic import Draws, beam, rank, service
from volery.client import Client
from volery.common.options import Commands
from volery.protos.api.errors import SetupError

if TYPE_CHECKING:
    from volery.workers.models.loader import Model

_PARTS = {make.__name__: make.__doc__ for make in (rank, beam, service)}
_PARTS["memory"] = "1,000 requests of mixed sizes"


def register(kinds: Commands) -> None:
    about = "ranking and beam search beside transformers, and under load"
    parser = bench_command(kinds, "pipelines", about, _PARTS)
    parser.add_argument("model", nargs="?", help=ANY_MODEL)
    parser.add_argument("--rounds", type=within(int, 1000), default=3, help="reports the median")
    parser.add_argument("--precision", choices=("full", "fp8", "fp8-all"), default="full")
    parser.add_argument(
        "--workers",
        type=within(int, 1024),
        help="start a cluster of so many, and measure `service` from a client, on text",
    )
    for name, text in (("mean_ms", "limit"), ("p99_ms", "limit"), ("seconds", "of each trial")):
        default = getattr(Limits(), name)
        flag, text = f"--{name.replace('_', '-')}", f"{text}, for `service` (default: {default})"
        parser.add_argument(flag, type=within(float, 1e6), default=default, help=text)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from volery.bench.suites.pipelines.suite import PipelineBench, as_table

    name, model, peer = load(args.model)
    if args.workers and model.tokenizer is None:
        raise SetupError("a cluster needs a model with a tokenizer; name one")
    parts, limits = set(args.only or _PARTS), Limits(args.mean_ms, args.p99_ms, args.seconds)
    bench = PipelineBench(model, args.scale, args.precision)
    report = bench.run(parts - {"service"} if args.workers else parts, peer, args.rounds, limits)
    if args.workers and "service" in parts:
        report["service"] = _service_on_cluster(args, name, model, limits, bench.flops)
    show(args, {"model": name} | report, as_table)


def _service_on_cluster(
    args: argparse.Namespace, name: str, model: "Model", limits: Limits, flops: float
) -> dict[str, Any]:
    """`flops` is the ceiling of one GPU, or of all the CPU's cores."""
    from volery.bench.harness.on_cluster import ClusterLoad, as_text
    from volery.bench.harness.on_pipelines import pipeline_file
    from volery.bench.suites.pipelines.suite import under_load

    config = model.decoder.config
    work = service(Draws(config.vocab_size, 0, args.scale))
    flops *= args.workers if model.decoder.on_gpu else 1
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "bench.yaml").write_text(
            json.dumps(pipeline_file(work, args.precision))
        )
        settings: dict[str, object] = {
            "model": name,
            "pipelines": [str(file)],
            "pipelines_only": True,
        }
        settings |= {"compile": "wait", "workers": args.workers, "dashboard": False}
        with served(settings) as child, Client(child.address) as client:
            (replica,) = client.status().workers[0].pipelines
            trial = ClusterLoad(child.address, replica.name, as_text(work, model.tokenizer))
            with contextlib.closing(trial):
                report = under_load(trial, limits, work, config, flops)
    form = replica.form
    return {"form": form, "measured": f"by a client of {args.workers} worker(s), on text"} | report
