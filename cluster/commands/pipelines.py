"""`volery compile`, `run` and `catalogue`."""

import argparse
import json
import sys
from collections.abc import Mapping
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

    swap = client_command(
        commands, "catalogue", "replace a pipeline's catalogue", _catalogue, admin=True
    )
    swap.add_argument("pipeline")
    swap.add_argument("file", type=Path, help=".txt, .csv, .tsv or .jsonl")
    swap.add_argument("--name", help="which catalogue, if the pipeline has several")


def _compile(args: argparse.Namespace) -> None:
    specs = read_pipelines(args.files)
    options = EngineOptions(
        device=args.device, dtype=args.dtype, allow_unsupported=args.allow_unsupported
    )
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
            value = float(text) if kind.startswith("number") else text
        except ValueError:
            raise SetupError(f"{name} must be a number, not {text!r}") from None
        if kind.endswith("s"):
            inputs.setdefault(name, []).append(value)
        elif inputs.setdefault(name, value) is not value:
            raise SetupError(f"{name} is given twice, and takes one {kind}")
    return inputs


def _catalogue(client: Client, args: argparse.Namespace) -> None:
    try:
        swapped = client.replace_catalogue(args.pipeline, args.file, catalogue=args.name)
    except OSError as error:
        raise SetupError(f"cannot read {args.file}: {error.strerror}") from error
    text = f"{swapped.name}: version {swapped.version}, {swapped.items:,} items"
    print(json.dumps(vars(swapped)) if args.json else text)
