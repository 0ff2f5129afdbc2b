"""Fills a dataclass from a YAML mapping, by its annotations.

pydantic would do this, but pipelines must load where only torch and transformers are installed.
"""

import dataclasses
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from volery.protos.api.errors import did_you_mean

T = TypeVar("T")

DERIVED = {"derived": True}  # the metadata of a field that is no key of the file
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Within(NamedTuple):
    low: float
    high: float


class Fault(ValueError):
    """A mistake in a pipeline file. `where` is the path of keys to it, as in `nodes.rank.k`."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where.lstrip('.')}: {problem}" if where else problem)


def fill(cls: type[T], values: object, where: str) -> T:
    """A key may be spelt with dashes, and null means its default."""
    declared = dataclasses.fields(cls)  # type: ignore[arg-type]
    fields = {field.name: field for field in declared if field.metadata != DERIVED}
    given = {}
    for key, value in as_mapping(values, where).items():
        if (name := str(key).replace("-", "_")) not in fields:
            raise Fault(f"{where}.{key}", f"unknown key{did_you_mean(name, fields)}")
        if value is not None:
            given[name] = convert(fields[name].type, value, f"{where}.{name}")
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory:  # both are MISSING
            raise Fault(f"{where}.{name}", "is missing")
    return cls(**given)


def as_mapping(value: object, where: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise Fault(where, f"must hold `key: value` lines, not {reprlib.repr(value)}")
    return value


def convert(kind: Any, value: Any, where: str) -> Any:
    """A single value will do for a list of one."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (typing.Union, types.UnionType):  # X | None
        return convert(args[0], value, where)
    if origin is Annotated:
        number, (low, high) = convert(args[0], value, where), args[1]
        if not low <= number <= high:
            raise Fault(where, f"must be from {low} to {high}, not {value}")
        return number
    if origin is list:
        return [convert(args[0], x, where) for x in (value if isinstance(value, list) else [value])]
    if origin is dict:
        items = as_mapping(value, where).items()
        return {str(key): convert(args[1], x, f"{where}.{key}") for key, x in items}
    if origin is Literal:
        if value not in args:
            raise Fault(where, f"must be one of {', '.join(args)}, not {reprlib.repr(value)}")
        return value
    return _scalar(kind, value, where)


def _scalar(kind: type, value: Any, where: str) -> Any:
    try:
        if isinstance(value, str | int | float):
            return _TRUTHS[str(value).lower()] if kind is bool else kind(str(value))
    except (KeyError, ValueError):
        pass
    noun = {str: "text", int: "an integer", float: "a number", bool: "true or false"}[kind]
    hint = "; put quotes around text that starts with {" if isinstance(value, dict) else ""
    raise Fault(where, f"must be {noun}, not {reprlib.repr(value)}{hint * (kind is str)}")
