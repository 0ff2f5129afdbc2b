"""Turns what was given in vLLM's words into settings."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from volery.cluster.flags.vllm.rules import Given, as_list
from volery.cluster.flags.vllm.spellings import RULES
from volery.cluster.settings import Settings
from volery.protos.api.errors import SetupError

logger = logging.getLogger(__name__)

PAGE = "docs/from-vllm.md"
_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
_ADDING_UP = "lora", "api_key_digests"


def translate(stored: Given, own_flags: Given, vllm_flags: Given) -> dict[str, Any]:
    """The values for `parse_settings`. Flags win over the file's keys, in whichever words."""
    given = {**stored, **own_flags, **vllm_flags}
    if len({x["model"] for x in (own_flags, vllm_flags) if "model" in x}) > 1:
        raise SetupError("MODEL and --model disagree; give one of them")
    flags = [*own_flags.items(), *vllm_flags.items()]
    values = _block({name: x for name, x in stored.items() if name not in dict(flags)}, given)
    return values | _settings(flags, given, _as_flag)


def _as_flag(name: str, value: object) -> str:
    return f"--{'no-' * (value is False)}{name.replace('_', '-')}"


def _block(keys: Given, given: Given) -> dict[str, Any]:
    """The top of a config file, or an entry of its `models`, where null undoes the top's value."""
    values = _settings(
        [(name, x) for name, x in keys.items() if x is not None], given, lambda name, _: name
    )
    values = {name: None for name in keys if name in _TYPES} | values
    if isinstance(entries := values.get("models"), list):
        values["models"] = [
            _block(x, {**given, **x}) if isinstance(x, dict) else x for x in entries
        ]
    return values


def _settings(
    pairs: list[tuple[str, Any]], given: Given, spell: Callable[[str, object], str]
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name, written in pairs:
        spelt = spell(name, written)
        for setting, value in _meaning(name, written, given, spelt).items():
            if setting not in values:
                values[setting] = value
            elif setting in _ADDING_UP:
                values[setting] = as_list(values[setting]) + as_list(value)
            elif not _are_equal(setting, values[setting], value):
                both = f"{sources[setting]} and {spelt}"
                raise SetupError(f"{both} disagree on {setting}: {values[setting]} or {value}")
            sources[setting] = spelt
    return values


def _meaning(name: str, value: Any, given: Given, spelt: str) -> Mapping[str, Any]:
    if name not in RULES:
        return {name: value}
    try:
        meaning = RULES[name].read(value, given)
    except SetupError as error:
        raise SetupError(f"{spelt}: {error}. See {PAGE}") from None
    if meaning.notice:
        logger.info("%s %s", spelt, meaning.notice)
    return meaning.settings


def _are_equal(setting: str, first: object, second: object) -> bool:
    read = TypeAdapter(_TYPES[setting]).validate_python
    try:
        return bool(read(first) == read(second))
    except ValidationError:
        return first == second
