"""What a flag of vLLM's can be here: another name of a setting, without effect, or refused."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from volery.protos.api.errors import SetupError

Takes = Literal["nothing", "one", "several"]  # values, on a command line
Given = Mapping[str, Any]  # all flags and keys, by name

ALWAYS = "Volery does that anyway"


class Meaning(NamedTuple):
    settings: Mapping[str, Any] = {}  # None is a setting's default
    notice: str = ""


class Rule(NamedTuple):
    read: Callable[[Any, Given], Meaning]  # raises SetupError
    takes: Takes = "one"


def alias(setting: str, convert: Callable[[Any], object] = lambda x: x) -> Rule:
    return Rule(lambda value, _: Meaning({setting: convert(value)}))


def switch(setting: str, on: bool = True) -> Rule:
    return Rule(lambda value, _: Meaning({setting: is_on(value) == on}), "nothing")


def ignored(reason: str, takes: Takes = "one") -> Rule:
    return Rule(lambda *_: Meaning(notice=f"has no effect: {reason}"), takes)


def refused(advice: str, takes: Takes = "one", unless: tuple[object, ...] = (False,)) -> Rule:
    """`unless` has the values that ask for what Volery does anyway."""

    def read(value: Any, _: Given) -> Meaning:
        if (is_on(value) if takes == "nothing" else value) not in unless:
            raise SetupError(advice)
        return Meaning(notice=f"has no effect: {ALWAYS}")

    return Rule(read, takes)


def choice(meanings: Mapping[str, Meaning], advice: str) -> Rule:
    """Each key holds the values, parted by spaces, that have that meaning."""
    by_value = {value: meaning for values, meaning in meanings.items() for value in values.split()}

    def read(value: Any, _: Given) -> Meaning:
        if str(value) not in by_value:
            raise SetupError(f"{str(value)[:100]!r} is not supported; {advice}")
        return by_value[str(value)]

    return Rule(read)


def each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def is_on(value: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise SetupError("must be true or false") from None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_object(value: object) -> dict[str, Any]:
    """It is JSON on a command line, and in a file that or a block."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SetupError(f"is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise SetupError("must be a JSON object")
    return found
