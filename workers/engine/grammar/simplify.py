"""Rewrites a JSON schema with only the keywords that llguidance has.

Each rewrite keeps the set of valid values, but for two that narrow it: a tagged union always gets
its tag, and a bound that llguidance cannot hold, such as the largest float, moves inwards. A
keyword that cannot be rewritten is refused by name, here or by llguidance.
"""

import json
import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import permutations
from typing import Any

from volery.workers.engine.grammar.logic import Logic, canonical
from volery.workers.engine.grammar.normalize import (
    Schema,
    Unenforceable,
    map_subschemas,
    normalize,
)

Keywords = dict[str, Any]
PropertyOrder = Callable[[Iterable[str]], list[str]]

_MOST_UNIQUE_VALUES = 5  # their arrays are listed, and these are 326
_LARGEST_NUMBER, _LARGEST_COUNT = 9 * 10**18, 2**31 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_CONDITIONAL = {"anyOf", "oneOf", "if", "dependentSchemas"}

_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
_LOOK_AHEAD = re.compile(r"\^\(\?([=!])((?:\\.|[^\\()])*)\)(?![*+?{])")
# llguidance cannot negate a pattern. These are the ones in zod's e-mail and Pydantic's decimal.
_NEGATED = {
    r"\.": r"^(?:[^.]|$)",
    r".*\.\.": r"^(?:\.?[^.\n])*\.?(?:\n|$)",
    r"^[-+.]*$": r"[^-+.\n]|\n(?s:.)",
}


def simplify(document: dict[str, Any], order: PropertyOrder = list) -> dict[str, Any]:
    """`order` sorts the names of an object's properties. Raises Unenforceable."""
    root, definitions = normalize(document)
    rewriter = _Rewriter(definitions, order)
    result, table = rewriter.rewrite(root), {}
    for name in rewriter.reached:  # which grows meanwhile
        table[name] = rewriter.rewrite(definitions[name])
    return (result if isinstance(result, dict) else {"allOf": [result]}) | {"$defs": table}


class _Rewriter:
    """Each rule takes its keywords out of a schema, and returns what must hold in their place."""

    def __init__(self, definitions: dict[str, Schema], order: PropertyOrder) -> None:
        self.reached: list[str] = []  # the definitions that the result refers to
        self._definitions, self._order = definitions, order
        self._logic = Logic(definitions)
        self._pointers: dict[str, str] = {}
        self._narrowed: dict[tuple[str, str], str] = {}
        self._rules: dict[str, Callable[[Keywords], list[Schema]]] = {
            "unevaluatedProperties": self._unevaluated_properties,
            "unevaluatedItems": _unevaluated_items,
            "propertyNames": self._property_names,
            "uniqueItems": self._unique_items,
            "oneOf": self._one_of,
            "not": self._not,
            "if": self._if,
            "dependentSchemas": _dependent_schemas,
            "contains": _contains,
            "minProperties": _min_properties,
            "maxProperties": _max_properties,
            "pattern": _look_aheads,
        }

    def rewrite(self, original: Schema) -> Schema:
        if isinstance(original, bool):
            return original
        schema = dict(original)
        extra = [x for key, rule in self._rules.items() if key in schema for x in rule(schema)]
        for key in ("then", "else", "minContains", "maxContains"):  # alone, these mean nothing
            schema.pop(key, None)
        _fit_numbers(schema)
        self._check_multiples(original)
        if extra:
            schema["allOf"] = [*schema.get("allOf", ()), *extra]
        if properties := schema.get("properties"):
            schema["properties"] = {name: properties[name] for name in self._order(properties)}
        if (name := schema.get("$ref")) is not None:
            if self._definitions[name] in (False, {"not": {}}):
                return False  # llguidance takes this anywhere but in a definition
            if name not in self._pointers:
                self._pointers[name] = f"#/$defs/{name}"
                self.reached.append(name)
            schema["$ref"] = self._pointers[name]
        schema = map_subschemas(schema, self.rewrite)
        return False if False in schema.get("allOf", ()) else schema

    def _check_multiples(self, schema: Keywords) -> None:
        """llguidance joins them into their least common multiple, whose digits must fit 32 bits."""
        if schema.keys() & {"allOf", "$ref"}:
            steps = {x["multipleOf"] for x in self._logic.parts(schema) if "multipleOf" in x}
            exact = [Decimal(str(step)) for step in steps]
            decimals = max((-min(int(x.as_tuple().exponent), 0) for x in exact), default=0)
            if len(steps) > 1 and math.lcm(*(int(x.scaleb(decimals)) for x in exact)) >= 2**32:
                raise Unenforceable("several multipleOf with so large a common multiple")

    def _negation(self, keyword: str, schema: Schema, *given: Schema) -> Schema:
        try:
            return self._logic.negation(schema, *given)
        except Unenforceable as error:
            raise Unenforceable(f"{keyword} would have to rule out {error}") from None

    def _not(self, schema: Keywords) -> list[Schema]:
        banned = schema.pop("not")
        overlaps = self._logic.may_hold(schema, banned)
        return [self._negation("not", banned, schema)] if overlaps else []

    def _if(self, schema: Keywords) -> list[Schema]:
        condition, then, otherwise = (schema.pop(key, True) for key in ("if", "then", "else"))
        if then is True and otherwise is True:
            return []
        unmet = True if then is True else self._negation("if", condition, schema)
        return [{"anyOf": [{"allOf": [condition, then]}, {"allOf": [unmet, otherwise]}]}]

    def _one_of(self, schema: Keywords) -> list[Schema]:
        """Any of the options, each narrowed until it shares no value with another."""
        options, logic = schema.pop("oneOf"), self._logic
        tag, marks = self._marks(options)
        narrowed = []
        for own, option in enumerate(options):
            mark = marks[own]
            if tag is not None and mark is not None:
                option = self._narrow(option, {"type": ["object"], "required": [tag]})
            rivals = [
                options[other]
                for other, theirs in enumerate(marks)
                if other != own and (mark is None or theirs is None or not mark.isdisjoint(theirs))
            ]
            rivals = [x for x in rivals if logic.may_hold(schema, option, x)]
            if rivals:
                apart = {"allOf": [self._negation("oneOf", x, schema, option) for x in rivals]}
                option = self._narrow(option, apart)
            narrowed.append(option)
        return [{"anyOf": narrowed}]

    def _marks(self, options: list[Schema]) -> tuple[str | None, list[set[str] | None]]:
        """The property that tells the options apart, if one does, and each one's values of it.
        With none, these are the options' own values."""
        logic = self._logic
        names = dict.fromkeys(name for x in options[:2] for name in logic.property_names(x))
        for name in names:
            marks = [logic.values(option, name) for option in options]
            known = [x for x in marks if x is not None]
            if len(known) > 1 and len(set().union(*known)) == sum(map(len, known)):
                return name, marks
        return None, list(map(logic.values, options))

    def _narrow(self, schema: Schema, extra: Keywords) -> Schema:
        """Both at once. llguidance cannot intersect a recursive definition, so that is copied."""
        if isinstance(schema, bool):
            return schema and extra
        if list(schema) in (["oneOf"], ["anyOf"]):
            return {key: [self._narrow(x, extra) for x in each] for key, each in schema.items()}
        if list(schema) != ["$ref"]:
            return schema | {"allOf": [*schema.get("allOf", ()), extra]}
        if (key := (schema["$ref"], json.dumps(extra))) not in self._narrowed:
            self._narrowed[key] = name = f"narrowed{len(self._narrowed)}"
            self._definitions[name] = self._narrow(self._definitions[schema["$ref"]], extra)
        return {"$ref": self._narrowed[key]}

    def _finite(self, schema: Schema) -> list[Any] | None:
        """All its values, if lists and types are all that it has."""
        parts = self._logic.parts(schema)
        lists = [part["enum"] for part in parts if "enum" in part]
        for part in parts:
            each = list(map(self._finite, part.get("anyOf", ())))
            if None in each or part.keys() - {"enum", "type", "anyOf"}:
                return None
            lists += [[x for values in each for x in values or ()]] if "anyOf" in part else []
        if not lists:
            return None
        distinct = {canonical(x): x for x in lists[0]}.values()
        return [x for x in distinct if self._logic.may_hold(schema, {"enum": [x]})]

    def _property_names(self, schema: Keywords) -> list[Schema]:
        names = schema.pop("propertyNames")
        if not self._logic.may_hold(schema, {"type": ["object"]}):
            return []
        listed = self._finite(names) if self._logic.may_hold(names, {"type": ["string"]}) else []
        if listed is not None:
            allowed = {x: True for x in listed if isinstance(x, str)}
            return [{"properties": allowed, "additionalProperties": False}]
        patterns = []
        for part in self._logic.parts(names):
            if others := part.keys() - {"type", "format", "pattern", "minLength", "maxLength"}:
                raise Unenforceable(f"propertyNames with {min(others)}")
            if part.get("format", "uuid") != "uuid":
                raise Unenforceable(f"propertyNames with the format {part['format']}")
            patterns += [_UUID] if "format" in part else []
            patterns += [part["pattern"]] if "pattern" in part else []
            if part.get("minLength") or "maxLength" in part:
                patterns.append(
                    f"^(?s:.){{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$"
                )
        if len(patterns) > 1 or (patterns and schema.get("patternProperties")):
            raise Unenforceable("propertyNames with more than one pattern or length")
        return [{"patternProperties": {x: True}, "additionalProperties": False} for x in patterns]

    def _unique_items(self, schema: Keywords) -> list[Schema]:
        several = {"type": ["array"], "minItems": 2}
        if not schema.pop("uniqueItems") or not self._logic.may_hold(schema, several):
            return []
        values = None if schema.get("prefixItems") else self._finite(schema.get("items", True))
        if values is None or len(values) > _MOST_UNIQUE_VALUES or schema.get("type") != ["array"]:
            raise Unenforceable(f"uniqueItems, but for an enum of up to {_MOST_UNIQUE_VALUES}")
        arrays = [list(x) for n in range(len(values) + 1) for x in permutations(values, n)]
        return [{"enum": arrays}]

    def _unevaluated_properties(self, schema: Keywords) -> list[Schema]:
        rest = schema.pop("unevaluatedProperties")
        parts = self._logic.parts(schema)
        takes_all = {"additionalProperties", "unevaluatedProperties"}
        if rest in (True, {}) or any(takes_all & part.keys() for part in parts):
            return []
        if conditional := _CONDITIONAL.intersection(key for part in parts for key in part):
            raise Unenforceable(f"unevaluatedProperties beside {min(conditional)}")
        evaluated = {
            key: {name: True for part in parts for name in part.get(key, ())}
            for key in ("properties", "patternProperties")
        }
        return [evaluated | {"additionalProperties": rest}]


def _fit_numbers(schema: Keywords) -> None:
    """llguidance reads each as a float, and takes the whole part of that in 64 bits."""
    for key in schema.keys() & {"maxLength", "maxItems", "maxProperties"}:
        schema[key] = min(schema[key], _LARGEST_COUNT)
    for key in schema.keys() & _BOUNDS:
        outwards = _BOUNDS[key]
        bound = min(outwards * schema[key], _LARGEST_NUMBER)
        if bound < -_LARGEST_NUMBER:
            raise Unenforceable(f"{key} beyond {_LARGEST_NUMBER:.0e}")
        if abs(bound) > 2**53:  # where floats are too far apart for the next whole number
            bound = math.nextafter(bound, -math.inf)
        schema[key] = outwards * bound
    for value in schema.get("enum", ()):
        if isinstance(value, int) and (abs(value) > _LARGEST_NUMBER or float(value) != value):
            raise Unenforceable("enum or const with an integer that no float equals")


def _unevaluated_items(schema: Keywords) -> list[Schema]:
    rest = schema.pop("unevaluatedItems")
    if rest in (True, {}) or "items" in schema:
        return []
    if beside := schema.keys() & {*_CONDITIONAL, "allOf", "$ref", "contains"}:
        raise Unenforceable(f"unevaluatedItems beside {min(beside)}")
    return [{"prefixItems": [True] * len(schema.get("prefixItems", ())), "items": rest}]


def _dependent_schemas(schema: Keywords) -> list[Schema]:
    rules = schema.pop("dependentSchemas").items()
    present = {name: {"type": ["object"], "required": [name], "allOf": [x]} for name, x in rules}
    return [{"anyOf": [{"properties": {name: False}}, x]} for name, x in present.items()]


def _contains(schema: Keywords) -> list[Schema]:
    wanted, least = schema.pop("contains"), schema.get("minContains", 1)
    if "maxContains" in schema or (least and wanted not in (True, {})):
        raise Unenforceable("contains")
    return [{"minItems": least}]


def _min_properties(schema: Keywords) -> list[Schema]:
    """llguidance counts only properties that are required or have no name in the schema."""
    if schema["minProperties"] <= len(set(schema.get("required", ()))):
        del schema["minProperties"]
    elif schema["minProperties"] == 1 and _is_closed(schema) and schema.get("type") == ["object"]:
        del schema["minProperties"]
        return [{"anyOf": [{"required": [name]} for name in schema.get("properties", ())]}]
    return []


def _max_properties(schema: Keywords) -> list[Schema]:
    if _is_closed(schema) and schema["maxProperties"] >= len(schema.get("properties", ())):
        del schema["maxProperties"]
    return []


def _is_closed(schema: Keywords) -> bool:
    return schema.get("additionalProperties") is False and not schema.get("patternProperties")


def _look_aheads(schema: Keywords) -> list[Schema]:
    """One that opens a pattern is another pattern for the same text."""
    extra: list[Schema] = []
    while (ahead := _LOOK_AHEAD.match(schema["pattern"])) and not _has_options(schema["pattern"]):
        if not (pattern := f"^(?:{ahead[2]})" if ahead[1] == "=" else _NEGATED.get(ahead[2])):
            break
        extra.append({"pattern": pattern})
        schema["pattern"] = "^" + schema["pattern"][ahead.end() :]
    return extra


def _has_options(pattern: str) -> bool:
    """Whether it has a `|` outside all groups."""
    depth = 0
    for token in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|[()|]", pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            return True
    return False
