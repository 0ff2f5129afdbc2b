"""Questions about schemas in the form that normalize.py gives them, and their negation."""

import json
import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from volery.workers.engine.grammar.normalize import TYPES, Schema, Unenforceable

_MOST_DEPTH = 8  # schemas can be recursive, so a question is followed only so far
_UNIONS = ("anyOf", "oneOf")

# keyword: (the type that it applies to, the keyword of its negation, what to add to its value)
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


class Logic:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions

    def parts(self, *schemas: Schema) -> list[dict[str, Any]]:
        """All that must hold at once: the schemas, and what their `allOf` and `$ref` bring in."""
        parts: list[dict[str, Any]] = []
        pending, seen = list(schemas), set()
        for schema in pending:
            if isinstance(schema, bool):
                parts += [] if schema else [{"type": []}]
                continue
            parts.append({k: x for k, x in schema.items() if k not in ("allOf", "$ref")})
            pending += schema.get("allOf", ())
            if (name := schema.get("$ref")) is not None and name not in seen:
                seen.add(name)
                pending.append(self._definitions[name])
        return parts

    def values(self, schema: Schema, key: str | None = None, depth: int = 0) -> set[str] | None:
        """A finite set that holds all values of the schema, or of its property `key`, if known."""
        found: list[set[str] | None] = []
        for part in self.parts(schema) if depth < _MOST_DEPTH else ():
            if key is None and "enum" in part:
                found.append(set(map(canonical, part["enum"])))
            if key in part.get("properties", ()):
                found.append(self.values(part["properties"][key], None, depth + 1))
            for union in filter(part.__contains__, _UNIONS):
                each = [self.values(option, key, depth + 1) for option in part[union]]
                found.append(None if None in each else set().union(*filter(None, each)))
        known = [x for x in found if x is not None]
        return set.intersection(*known) if known else None

    def property_names(self, schema: Schema, depth: int = 0) -> Iterator[str]:
        for part in self.parts(schema) if depth < _MOST_DEPTH else ():
            yield from part.get("properties", ())
            for option in (*part.get("anyOf", ()), *part.get("oneOf", ())):
                yield from self.property_names(option, depth + 1)

    def may_hold(self, *schemas: Schema, depth: int = 0) -> bool:
        """False only if no value satisfies them all."""
        if depth == _MOST_DEPTH:
            return True
        parts = self.parts(*schemas)
        for part in parts:
            for union in filter(part.__contains__, _UNIONS):
                options = part.pop(union)
                return any(self.may_hold(*parts, x, depth=depth + 1) for x in options)
        types = _common_types(parts)
        if enums := [set(map(canonical, part["enum"])) for part in parts if "enum" in part]:
            types &= {_type_of(json.loads(value)) for value in set.intersection(*enums)}
        return any(self._type_may_hold(kind, parts, depth) for kind in types)

    def negation(self, schema: Schema, *given: Schema, depth: int = 0) -> Schema:
        """Of the values that satisfy all that is `given`, it takes just those that `schema` does
        not. Raises Unenforceable if that cannot be said without `not`."""
        if isinstance(schema, bool):
            return not schema
        ways = (way for key in schema for way in self._violations(schema, key, given, depth + 1))
        return {"anyOf": list(ways)}

    def _type_may_hold(self, kind: str, parts: list[dict[str, Any]], depth: int) -> bool:
        def bounds(low: str, high: str) -> tuple[float, float]:
            least = max((x[low] for x in parts if low in x), default=-math.inf)
            return least, min((x[high] for x in parts if high in x), default=math.inf)

        if kind in ("integer", "number"):
            least, most = bounds("minimum", "maximum")
            above, below = bounds("exclusiveMinimum", "exclusiveMaximum")
            return least <= most and least < below and above < min(most, below)
        if kind == "string":
            least, most = bounds("minLength", "maxLength")
            return least <= most
        if kind == "array":
            least, most = bounds("minItems", "maxItems")
            firsts = [(x.get("prefixItems") or [x.get("items", True)])[0] for x in parts]
            return least <= most and (least < 1 or self.may_hold(*firsts, depth=depth + 1))
        required = {name for x in parts for name in x.get("required", ()) if kind == "object"}
        return all(
            self.may_hold(*(_property(x, name) for x in parts), depth=depth + 1)
            for name in required
        )

    def _violations(
        self, schema: dict[str, Any], key: str, given: tuple[Schema, ...], depth: int
    ) -> list[Schema]:
        """The values that break one keyword, as options."""
        value = schema[key]
        if depth > _MOST_DEPTH:
            raise Unenforceable("a schema that is recursive or this deep")
        match key:
            case "not":
                return [value]
            case "$ref":
                return [self.negation(self._definitions[value], *given, depth=depth)]
            case "allOf":
                return [self.negation(part, *given, depth=depth) for part in value]
            case "anyOf":
                return [{"allOf": [self.negation(option, *given, depth=depth) for option in value]}]
            case "type" if _common_types(self.parts(*given)) <= _types(schema):
                return []
            case "type" if "number" in value or "integer" not in value:
                return [{"type": [x for x in TYPES if x not in _types(schema)]}]
            case "enum" if not any(isinstance(x, list | dict) for x in value):
                return _all_but(value)
            case "required":
                return [{"type": ["object"], "properties": {name: False}} for name in value]
            case "properties":
                parts = self.parts(*given)
                broken = [
                    {name: self.negation(inner, *(_property(x, name) for x in parts), depth=depth)}
                    for name, inner in value.items()
                ]
                return [{"type": ["object"], "properties": x, "required": [*x]} for x in broken]
            case _ if key in _OPPOSITES:
                kind, opposite, step = _OPPOSITES[key]
                impossible = step < 0 and value < 1
                return [] if impossible else [{"type": [kind], opposite: value + step}]
            case "items" | "additionalProperties" if value in (True, {}):
                return []
        raise Unenforceable("the type integer" if key == "type" else key)


def canonical(value: Any) -> str:
    """The same text for equal JSON values, such as 1 and 1.0, but not for 1 and true."""
    if isinstance(value, list):
        return f"[{','.join(map(canonical, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{json.dumps(k)}:{canonical(value[k])}' for k in sorted(value))}}}"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def _types(schema: dict[str, Any]) -> set[str]:
    """In these sets, "number" stands for those that are not integers."""
    types = set(schema.get("type", TYPES))
    return types | {"integer"} if "number" in types else types


def _common_types(parts: list[dict[str, Any]]) -> set[str]:
    return set(TYPES).intersection(*map(_types, parts))


def _type_of(value: Any) -> str:
    return TYPES[[type(None), bool, int, float, str, list, dict].index(type(value))]


def _property(schema: dict[str, Any], name: str) -> Schema:
    """A schema that the property's value satisfies. Patterns are not looked into."""
    other = bool(schema.get("patternProperties")) or schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, other)


def _all_but(values: list[Any]) -> list[Schema]:
    words = [x for x in (None, True, False) if not any(x is value for value in values)]
    options: list[Schema] = [{"type": ["array", "object"]}, {"enum": words}]
    texts = [x for x in values if isinstance(x, str)]
    options.append({"type": ["string"]} | ({"pattern": f"^{_other_than(texts)}$"} if texts else {}))
    numbers = sorted({x for x in values if type(x) in (int, float)})
    for above, below in pairwise([None, *numbers, None]):
        gap = {"exclusiveMinimum": above, "exclusiveMaximum": below}
        options.append({"type": ["number"]} | {k: x for k, x in gap.items() if x is not None})
    return options


def _other_than(texts: list[str]) -> str:
    """A regular expression for all other texts: each leaves these somewhere, or stops short."""
    following: dict[str, set[str]] = {}
    for text in texts:
        for end in range(len(text) + 1):
            following.setdefault(text[:end], set()).update(text[end : end + 1])
    options = []
    for start, characters in following.items():
        other = f"[^{_escape(''.join(sorted(characters)))}]" if characters else "(?s:.)"
        options.append(f"{_escape(start)}(?:{other}(?s:.*)){'?' * (start not in texts)}")
    return f"(?:{'|'.join(options)})"


def _escape(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)
