"""`volery compile`, `run`, `catalogue` and `deploy`."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from volery.client import Client
from volery.cluster.commands.query import CALL_FLAGS, client_command
from volery.common.options import Commands
from volery.common.pipelines.files import read_pipelines
from volery.common.userfiles import read_json
from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.pipeline.spec import CALL_OPTIONS
from volery.workers.options import EngineOptions


def register(commands: Commands) -> None:
    build = commands.add_parser("compile", help="compile pipelines ahead of `serve`")
    build.add_argument("files", nargs="+", type=Path, metavar="FILE")
    build.add_argument("--model", help="the model that will be served")
    build.add_argument("--device", default="auto", metavar="auto|cpu|cuda")
    build.add_argument("--dtype", default="auto", help="as for `serve`")
    build.add_argument("--kv-dtype", default="auto", help="as for `serve`")
    build.add_argument("--quantization", help="as for `serve`")
    build.add_argument("--allow-unsupported", action="store_true", help="as for `serve`")
    build.add_argument(
        "--inputs", type=Path, metavar="FILE", help="a request, as JSON, to measure FP8's drift on"
    )
    build.add_argument("--json", action="store_true")
    build.set_defaults(run=_compile)

    run = client_command(commands, "run", "call a pipeline", _run)
    run.add_argument("pipeline")
    run.add_argument(
        "values", nargs="*", metavar="INPUT=VALUE", help="repeat an input for each entry of a list"
    )
    run.add_argument("--inputs", type=Path, metavar="FILE", help="a JSON object of inputs")
    for name, details in CALL_FLAGS.items():
        run.add_argument(f"--{name}", **details)

    text = "replace a pipeline's catalogue, or change some of its items"
    swap = client_command(commands, "catalogue", text, _catalogue, admin=True)
    swap.add_argument("pipeline")
    swap.add_argument("file", type=Path, nargs="?", help=".txt, .csv, .tsv, .jsonl or .parquet")
    swap.add_argument("--name", help="which catalogue, if the pipeline has several")
    kinds = swap.add_mutually_exclusive_group()
    kinds.add_argument("--upsert", action="store_true", help="add or overwrite the file's items")
    kinds.add_argument("--delete", action="store_true", help="delete the file's items")
    text = "forget all stored changes, and read the pipeline's own file again"
    kinds.add_argument("--reset", action="store_true", help=text)

    text = "add or replace a pipeline while serving"
    deploy = client_command(commands, "deploy", text, _deploy, admin=True)
    deploy.add_argument("file", type=Path, nargs="?", help="the files that it names go with it")
    deploy.add_argument("--model", help="whose workers run a new one (default: the first model's)")
    deploy.add_argument(
        "--remove",
        metavar="PIPELINE",
        help="remove one that was deployed, and its catalogues' changes",
    )


def _compile(args: argparse.Namespace) -> None:
    specs = read_pipelines(args.files)
    names = "device", "dtype", "kv_dtype", "quantization", "allow_unsupported"
    options = EngineOptions(**{name: getattr(args, name) for name in names})
    inputs = read_json(args.inputs) if args.inputs else None
    if not args.model and any(None in spec.models() for spec in specs):
        raise SetupError("a node names no model, so give the one that will be served: --model")

    from volery.workers.models.cache import ModelCache
    from volery.workers.pipelines.drift import fp8_drift
    from volery.workers.pipelines.pipeline import Pipeline

    model_cache = ModelCache(args.model, options)
    for spec in specs:
        pipeline = Pipeline(spec, model_cache)
        pipeline.forms.start_build(background=False)
        if pipeline.forms.error or not (build := pipeline.forms.build):
            raise SetupError(f"{spec.file}: {pipeline.forms.error}")
        try:
            drift = fp8_drift(spec, model_cache, inputs)
        except InvalidRequest as error:
            raise SetupError(f"{spec.file}: {error}") from error
        if args.json:
            report = {"pipeline": spec.name, "artefact": str(build.cache.folder)}
            facts = {"rebuilt": build.rebuilt, "peak_bytes": pipeline.peak_bytes}
            print(json.dumps(report | facts | {"fp8_drift": drift}))
            continue
        state = "compiled" if build.rebuilt else "up to date"
        print(f"{spec.name}: {state} in {build.cache.folder}")
        print(f"  memory beyond the weights: at most {pipeline.peak_bytes / 1e6:,.0f} MB")
        for node, x in drift.items():
            print(
                f"  FP8 drift of {node}, over {x['values']} values: mean {x['mean']:.2g}, "
                f"largest {x['largest']:.2g}"
            )


def _run(client: Client, args: argparse.Namespace) -> None:
    inputs = read_json(args.inputs) if args.inputs else {}
    if args.values:
        known = {x.name: x.inputs for x in client.status(timeout=10).pipelines}
        inputs |= _typed(args.values, known.get(args.pipeline, {}))
    if reserved := inputs.keys() & CALL_OPTIONS:
        raise SetupError(f"{reserved.pop()}: the pipeline has no such input")
    result = client.run(
        args.pipeline, **{name: getattr(args, name) for name in CALL_FLAGS}, **inputs
    )
    if args.json:
        print(json.dumps({"outputs": result, **vars(result)}, default=vars))
        return
    for name, value in result.items():
        print(f"{name}: {json.dumps(value, ensure_ascii=False)}")
    facts = [f"{node} {seconds * 1e3:.1f} ms" for node, seconds in result.timings.items()]
    facts += [f"catalogue {name} {version}" for name, version in result.catalogues.items()]
    print(f"worker {result.worker}: {', '.join(facts)}", file=sys.stderr)


def _typed(assignments: list[str], types: Mapping[str, str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        kind = types.get(name, "texts")  # the router has the better message for an unknown name
        if not equals:
            raise SetupError(f"{assignment!r} is not of the form INPUT=VALUE")
        try:
            value = text if kind.startswith("text") else float(text)
        except ValueError:
            raise SetupError(f"{name} must be a number, not {text!r}") from None
        if kind.endswith("s") or kind == "vector":
            inputs.setdefault(name, []).append(value)
        elif inputs.setdefault(name, value) is not value:
            raise SetupError(f"{name} is given twice, and takes one {kind}")
    return inputs


def _catalogue(client: Client, args: argparse.Namespace) -> None:
    if args.reset == bool(args.file):
        raise SetupError("give either a file or --reset")
    if args.reset:
        now = client.reset_catalogue(args.pipeline, catalogue=args.name)
    else:
        change = client.upsert_items if args.upsert else client.delete_items
        send = change if args.upsert or args.delete else client.replace_catalogue
        with _reading(args.file):
            now = send(args.pipeline, args.file, catalogue=args.name)
    text = f"{now.name}: version {now.version}, {now.items:,} items"
    print(json.dumps(vars(now)) if args.json else text)


def _deploy(client: Client, args: argparse.Namespace) -> None:
    if bool(args.remove) == bool(args.file):
        raise SetupError("give either a file or --remove PIPELINE")
    if args.remove:
        client.undeploy(args.remove)
        print(json.dumps({"name": args.remove}) if args.json else f"{args.remove}: removed")
        return
    with _reading(args.file):
        deployed = client.deploy(args.file, model=args.model)
    print(json.dumps(vars(deployed)) if args.json else f"{deployed.name}: deployed")
    workers = [w for w in client.status(timeout=10).workers if w.model == deployed.model]
    replicas = (x for w in workers[:1] for x in w.pipelines)
    for catalogue in (y for x in replicas if x.name == deployed.name for y in x.catalogues):
        if catalogue.source != "file":
            note = f"catalogue {catalogue.name} is the stored {catalogue.source}"
            print(
                f"{note}; `volery catalogue {deployed.name} --reset` forgets that", file=sys.stderr
            )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from error
