"""Reads JSON schemas, for formats whose arguments are not JSON.

A grammar is written from these readings. They may narrow a schema, but never widen it: a keyword
that cannot be held raises ValueError, with its name.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from volery.common.text.formats.parts.parser import Json
from volery.common.text.formats.parts.rules import ANY_TEXT, literal

TYPES = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
UNREADABLE = ValueError, LookupError, TypeError, AttributeError, RecursionError  # a bad schema
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_TYPE_OF |= {list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MOST_STEPS = 20_000  # the router reads schemas too, on its event loop
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "$defs"}

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9.-]*(:[0-9]+)?"
_URI_TEXT = r"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:\/\/{_HOST}([\/?]{_URI_TEXT})?(#{_URI_TEXT})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
}


class Budget:
    """Bounds the work of reading, as a short schema can have very many alternatives."""

    def __init__(self, steps: int = _MOST_STEPS) -> None:
        self._left = steps

    def count(self, flat: Json) -> Json:
        self._left -= (
            1 + len(flat) + sum(len(x) for x in flat.values() if isinstance(x, list | dict))
        )
        if self._left < 0:
            raise ValueError("so many anyOf, allOf or $ref in this format of tool calls")
        return flat


def options(schema: Any, root: Json, budget: Budget | None = None) -> list[Json]:
    """The schema as alternatives with no `$ref`, `anyOf` or `allOf` at their top."""
    count = (budget or Budget()).count

    def read(node: Any) -> list[Json]:
        if not isinstance(node, dict):
            return [count({})] if node else []
        count(node)
        parts = [read(x) for x in node.get("allOf", ())]
        parts += [[y for x in node[k] for y in read(x)] for k in ("anyOf", "oneOf") if k in node]
        if "$ref" in node:
            parts.append(read(target(node["$ref"], root)))
        found = [{key: x for key, x in node.items() if key not in _COMBINING}]
        for part in parts:
            found = [count(_both(one, other)) for one in found for other in part]
        return [x for x in found if types_of(x)]

    return read(schema)


def types_of(option: Json) -> frozenset[str]:
    given = option.get("type", TYPES)
    types = frozenset([given] if isinstance(given, str) else given)
    types |= {"integer"} if "number" in types else set()
    if "enum" in option or "const" in option:
        types &= set(map(type_of, option["enum"] if "enum" in option else [option["const"]]))
    return types | {"null"} if option.get("nullable") is True else types


def type_of(value: object) -> str:
    return _TYPE_OF[type(value)]


def argument_types(root: Json) -> Callable[[str], frozenset[str]]:
    """Gives the types that each of a tool's arguments may have. All share one budget."""
    budget = Budget(2 * _MOST_STEPS)

    @cache
    def alternatives() -> list[Json]:
        return options(root, root, budget)

    @cache
    def types(key: str) -> frozenset[str]:
        budget.count({})
        inner = {"anyOf": [_property(x, key) for x in alternatives()]}
        return frozenset().union(*map(types_of, options(inner, root, budget))) or TYPES

    return types


def read_value(text: str) -> tuple[str, str]:
    """The type and the JSON of a value in JSON, or of True, False or None. Else it is a string."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        return type_of(json.loads(word, parse_constant=int)), word  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return "string", json.dumps(text, ensure_ascii=False)


def members(option: Json) -> Iterator[tuple[str, Any, bool]]:
    """An object's named properties, each with its schema and whether it is required."""
    refuse(option, "enum", "patternProperties", "minProperties", "maxProperties")
    required = dict.fromkeys(option.get("required", ()))
    for key in option.get("properties", {}) | required:
        if (schema := _property(option, key)) is not False or key in required:
            yield key, schema, key in required


def unnamed(option: Json) -> Any:
    """The schema of an object's other properties. One that names any gets no others."""
    named = option.get("properties") or option.get("required")
    return not named and option.get("additionalProperties", True)


def string_pattern(option: Json) -> str:
    """A terminal's expression for the option's strings, with no quotes or escapes."""
    from llguidance import regex_to_lark

    refuse(option)
    parts = [f"/(?s:.){{{option.get('minLength', 0)},{option.get('maxLength', '')}}}/"]
    if "enum" in option:
        parts.append(" | ".join(literal(x) for x in option["enum"] if isinstance(x, str)))
    if (name := option.get("format")) and name not in _FORMATS:
        raise ValueError(f"the format {name} in this format of tool calls")
    parts += [f"/{_FORMATS[name]}/"] if name else []
    if pattern := option.get("pattern"):
        before = after = ANY_TEXT
        if pattern.startswith("^"):
            before, pattern = "", pattern[1:]
        if pattern.endswith("$") and not pattern.endswith("\\$"):
            after, pattern = "", pattern[:-1]
        parts.append(f"{before} /(?:{regex_to_lark(pattern, 'dw')})/ {after}")
    return " & ".join(f"({x})" for x in parts)


def refuse(option: Json, *keywords: str) -> None:
    if "allOf" in option:
        raise ValueError(f"two values of {option['allOf']} at once in this format of tool calls")
    for keyword in keywords:
        if option.get(keyword) not in (None, {}):
            raise ValueError(f"{keyword} here, in this format of tool calls")


def _property(option: Json, key: str) -> Any:
    return option.get("properties", {}).get(key, option.get("additionalProperties", True))


def target(ref: str, root: Json) -> Any:
    node = root
    for step in ref.split("/")[1:]:
        node = node[step.replace("~1", "/").replace("~0", "~")]
    return node


def _both(one: Json, other: Json) -> Json:
    """`allOf` in the result names a keyword whose two values could not be joined."""
    if not (one and other):
        return one or other
    both = one | other | {"type": sorted(types_of(one) & types_of(other))}
    if "properties" in both:
        names = one.get("properties", {}) | other.get("properties", {})
        both["properties"] = {x: {"allOf": [_property(one, x), _property(other, x)]} for x in names}
    if "required" in both:
        both["required"] = [*one.get("required", ()), *other.get("required", ())]
    for key in (one.keys() & other.keys()) - {"type", "properties", "required"}:
        if one[key] != other[key]:
            both["allOf"] = key
    return both
