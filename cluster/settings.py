"""A cluster's settings: one definition for the flags and for the YAML file."""

import argparse
import difflib
import typing
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from volery.protos.address import DEFAULT_GRPC_PORT, DEFAULT_HOST
from volery.protos.errors import SetupError
from volery.protos.userfiles import read_yaml
from volery.workers.engine.options import EngineOptions, setting


@dataclass(frozen=True, kw_only=True)
class Settings(EngineOptions):
    model: str = setting("", "a Hugging Face hub name, or a folder")
    workers: int | None = setting(None, "number of workers (default: fill the GPUs; 1 on a CPU)")
    gpus_per_worker: float = setting(1.0, "a fraction puts several workers on one GPU")
    cpus_per_worker: int | None = setting(
        None, "threads of each worker (default: an equal share of the cores; 1 with a GPU)"
    )
    host: str = setting(DEFAULT_HOST, "address that the router listens on")
    grpc_port: int = setting(DEFAULT_GRPC_PORT, "0 takes a free port")
    ray_address: str | None = setting(None, "join this Ray cluster instead of starting one")
    name: str = setting("volery", "name of the Serve application")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise SetupError("no model is named: give MODEL, or `model` in the config file")
        self._at_least(workers=1, cpus_per_worker=1)
        self._fraction("gpus_per_worker")
        self._require("grpc_port", 0 <= self.grpc_port < 65536, "from 0 to 65535")
        self._require("host", bool(self.host), "an address")
        self._require("name", bool(self.name), "a name")

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**{f.name: getattr(self, f.name) for f in fields(EngineOptions)})


def parse_settings(values: Mapping[Any, Any]) -> Settings:
    """Check keys, types and ranges. A key may be spelt with dashes, and null means its default."""
    names = [field.name for field in fields(Settings)]
    given: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in names:
            hint = "".join(
                f"; did you mean {x}?" for x in difflib.get_close_matches(name, names, 1)
            )
            raise SetupError(f"unknown setting {key!r}{hint}")
        if value is not None:
            given[name] = value
    try:
        return TypeAdapter(Settings).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r}"
        ) from None


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML settings; flags win")
    for field in fields(Settings):
        text = field.metadata["help"] + (f" (default: {field.default})" if field.default else "")
        if field.name == "model":
            parser.add_argument("model", nargs="?", metavar="MODEL", help=text)
            continue
        literal = typing.get_origin(field.type) is typing.Literal
        metavar = (
            "|".join(typing.get_args(field.type)) if literal else field.name.split("_")[-1].upper()
        )
        parser.add_argument(f"--{field.name.replace('_', '-')}", metavar=metavar, help=text)


def settings_from_flags(args: argparse.Namespace) -> Settings:
    stored = read_yaml(args.config) if args.config else {}
    flags = {
        f.name: value for f in fields(Settings) if (value := getattr(args, f.name)) is not None
    }
    return parse_settings({**stored, **flags})
