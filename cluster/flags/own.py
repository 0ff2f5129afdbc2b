"""A flag for each setting, and the config file beneath them."""

import argparse
import typing
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from volery.cluster.flags import vllm
from volery.cluster.flags.keys import with_environment_key
from volery.cluster.flags.parser import STAND_IN
from volery.cluster.home import is_file
from volery.cluster.settings import TLS_FILES, Settings, as_listed, by_name, parse_settings
from volery.common.hub import is_folder
from volery.common.yamlfiles import read_yaml

_NOUNS = {"chat_template": "FILE", "disk_kv": "FOLDER", "speculate": "off|suffix|MODEL"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """A `Parser` then takes vLLM's flags too."""
    parser.add_argument(
        STAND_IN, dest="vllm", action="store_const", const={}, default={}, help=argparse.SUPPRESS
    )
    parser.epilog = f"The common flags of `vllm serve` work too; see {vllm.PAGE}."
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML settings; flags win")
    for field in fields(Settings):
        text = field.metadata["help"] + (f" (default: {field.default})" if field.default else "")
        flag = f"--{field.name.replace('_', '-')}"
        if field.name == "model":
            parser.add_argument("model", nargs="?", metavar="MODEL", help=text)
        elif field.name == "models":
            parser.add_argument("models", nargs="*", metavar="MODEL", help=text)
        elif field.name == "served_model_name":
            parser.add_argument(flag, nargs="+", metavar="NAME", help=text)
        elif field.name == "api_key_digests":
            parser.add_argument(flag, nargs="+", action="extend", metavar="SHA256", help=text)
        elif field.name == "lora":
            parser.add_argument(flag, action="append", metavar="NAME=PATH", help=text)
        elif field.name == "pipelines":
            parser.add_argument(
                "--pipeline", dest="pipelines", action="append", metavar="FILE", help=text
            )
        elif field.type in (bool, bool | None):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            literal = typing.get_origin(field.type) is typing.Literal
            choices = "|".join(typing.get_args(field.type) * literal)
            noun = _NOUNS.get(field.name, field.name.split("_")[-1].upper())
            parser.add_argument(flag, metavar=choices or noun, help=text)


def settings_from_flags(args: argparse.Namespace) -> Settings:
    """Raises SetupError. A flag of vLLM's that has no effect here is logged."""
    stored = _beside(args.config.parent, read_yaml(args.config)) if args.config else {}
    given, names = dict(vars(args)), args.served_model_name or []
    if names[1:] and not (args.model or "model" in args.vllm):  # `--served-model-name NAME MODEL`
        given |= {"served_model_name": names[:1], "model": names[1], "models": names[2:]}
    flags = {f.name: x for f in fields(Settings) if (x := given[f.name]) not in (None, [])}
    return parse_settings(with_environment_key(vllm.translate(stored, flags, args.vllm)))


def _beside(folder: Path, written: Mapping[Any, Any]) -> dict[str, Any]:
    """The paths in a config file are relative to it, but for those under vLLM's keys."""

    def path(name: object) -> str:
        return str(folder / Path(str(name)).expanduser())

    def adapter(entry: object) -> str:
        name, equals, source = str(entry).partition("=")
        return name + equals + (path(source) if source and is_folder(path(source)) else source)

    stored = {name: as_listed(name, x) for name, x in by_name(written, vllm.KEYS).items()}
    for name, value in stored.items():
        match name, value:
            case "pipelines", list():
                stored[name] = list(map(path, value))
            case "lora", list():
                stored[name] = list(map(adapter, value))
            case "models", list():
                stored[name] = [_beside(folder, x) if isinstance(x, dict) else x for x in value]
            case "ledger", str() if value and is_file(value):
                stored[name] = path(value)
            case _, str() if value and name in (*TLS_FILES, "chat_template", "disk_kv"):
                stored[name] = path(value)
    return stored
