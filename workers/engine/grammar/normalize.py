"""Gives a JSON schema of any draft one spelling, that of 2020-12, with the same meaning.

Annotations go, and `const` becomes `enum`. All that a `$ref` can reach moves to one table, so later
rewriting cannot break a pointer. A keyword with a value of the wrong type is refused.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Schema = dict[str, Any] | bool

_SUBSCHEMA = {"items", "additionalProperties", "propertyNames", "contains", "not"}
_SUBSCHEMA |= {"if", "then", "else", "unevaluatedProperties", "unevaluatedItems"}
_SUBSCHEMA_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SUBSCHEMA_MAP = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {x + y for x in ("min", "max") for y in ("Length", "Items", "Properties", "Contains")}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_TEXTS = {"$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"}
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_SUBSCHEMA, (dict, bool)),
    **dict.fromkeys([*_SUBSCHEMA_LIST, "enum", "required", "type"], (list,)),
    **dict.fromkeys(_SUBSCHEMA_MAP, (dict,)),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(_NUMBERS, (int, float)),
    **dict.fromkeys(_TEXTS, (str,)),
    "uniqueItems": (bool,),
}
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

# Those that llguidance has a pattern for. To a validator, any format is only an annotation.
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_FORMATS |= {"uri"}
_DATA = {"const", "enum", "default", "examples"}
_BASE = "https://schema.invalid/"  # only a name: nothing is ever fetched


class Unenforceable(ValueError):
    """Its text names the keyword."""


def normalize(document: dict[str, Any]) -> tuple[Schema, dict[str, Schema]]:
    """The root, and the table that the value of each `$ref` is now a key of."""
    reader = _Reader(document)
    root, definitions = reader.read(document, _BASE), {}
    for name, target, base in reader.targets:  # which grows meanwhile
        definitions[name] = reader.read(target, base)
    return root, definitions


def map_subschemas(schema: dict[str, Any], change: Any) -> dict[str, Any]:
    """A copy, with `change` applied to each schema directly inside it."""
    result = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMA:
            result[key] = change(value)
        elif key in _SUBSCHEMA_LIST:
            result[key] = list(map(change, value))
        elif key in _SUBSCHEMA_MAP:
            result[key] = {name: change(inner) for name, inner in value.items()}
    return result


class _Reader:
    def __init__(self, document: dict[str, Any]) -> None:
        self.targets: list[tuple[str, Any, str]] = []  # each with its name and its parent's base
        self._document = document
        self._names: dict[int, str] = {}
        self._old_draft = bool(re.search("draft-0|2019-09", str(document.get("$schema"))))

    def read(self, node: Any, base: str) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise Unenforceable(f"a schema must be an object or a boolean, not {node!r:.40}")
        base = urldefrag(urljoin(base, _own_id(node))).url if _own_id(node) else base
        schema = dict(_checked(_respelt(node, self._old_draft)))
        if "$ref" in schema:
            schema["$ref"] = self._name(schema["$ref"], base)
        return map_subschemas(schema, lambda inner: self.read(inner, base))

    def _name(self, ref: str, base: str) -> str:
        address, fragment = (base, ref[1:]) if ref[:1] == "#" else urldefrag(urljoin(base, ref))
        try:
            if fragment[:1] in ("", "/"):
                node, base = self._resources[address]
                for step in unquote(fragment).split("/")[1:]:
                    step, base = step.replace("~1", "/").replace("~0", "~"), address
                    node = node[int(step)] if isinstance(node, list) else node[step]
            else:
                node, base = self._resources[f"{address}#{fragment}"]
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"$ref {ref!r:.100} points to nothing in the schema") from None
        if id(node) not in self._names:
            self._names[id(node)] = name = str(len(self._names))
            self.targets.append((name, node, base))
        return self._names[id(node)]

    @cached_property
    def _resources(self) -> dict[str, tuple[Any, str]]:
        """By address, all that has an id or an anchor, with its parent's base."""
        found: dict[str, tuple[Any, str]] = {_BASE: (self._document, _BASE)}
        pending: list[tuple[Any, str]] = [(self._document, _BASE)]
        for node, outer in pending:
            if isinstance(node, list):
                pending += [(inner, outer) for inner in node]
            elif isinstance(node, dict):
                base = outer
                if own := _own_id(node):
                    found.setdefault(urljoin(outer, own).removesuffix("#"), (node, outer))
                    base = urldefrag(urljoin(outer, own)).url
                if isinstance(anchor := node.get("$anchor"), str):
                    found.setdefault(f"{base}#{anchor}", (node, outer))
                pending += [(inner, base) for key, inner in node.items() if key not in _DATA]
        return found


def _own_id(node: dict[str, Any]) -> str:
    own = node.get("$id")
    return own if isinstance(own, str) else ""


def _respelt(node: dict[str, Any], old_draft: bool) -> dict[str, Any]:
    # Some generators write null for what is not set.
    schema = {key: value for key, value in node.items() if value is not None or key == "const"}
    also: list[Any] = []
    if "const" in schema:
        also += [{"enum": schema["enum"]}] if "enum" in schema else []
        schema["enum"] = [schema["const"]]
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    elif old_draft and "items" in schema:
        schema.pop("prefixItems", None)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):  # draft 3's, which its parent has taken
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict):
        needed = [k for k, x in properties.items() if type(x) is dict and x.get("required") is True]
        also += [{"required": needed}] if needed else []
    for key in ("dependencies", "dependentRequired"):
        if isinstance(rules := schema.get(key, {}), dict):
            for name, rule in rules.items():
                rule = {"required": rule} if isinstance(rule, list) else rule
                also.append({"dependentSchemas": {name: rule}})
        else:
            raise Unenforceable(f"{key} must be an object")
    if also and isinstance(parts := schema.get("allOf", []), list):
        schema["allOf"] = parts + also
    return schema


def _checked(schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keywords that can make a value invalid."""
    for key, value in schema.items():
        if key not in _VALUE_TYPES:
            continue
        if key in _COUNTS and isinstance(value, float) and value.is_integer():
            value = int(value)
        if (
            type(value) not in _VALUE_TYPES[key]
            or (key == "type" and not all(x in TYPES for x in value))
            or (key == "required" and not all(isinstance(x, str) for x in value))
        ):
            raise Unenforceable(f"{key} cannot be {value!r:.60}")
        if key != "format" or value in _FORMATS:
            yield key, value
