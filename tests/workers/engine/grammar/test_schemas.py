"""Schemas as their generators write them, and random ones, judged by jsonschema and Pydantic."""

import contextlib
import json
import re
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from volery.protos.api.errors import InvalidRequest

from support.grammars import (
    VALUES,
    draw,
    random_document,
    random_pattern,
    request,
    shared_grammars,
    takes,
)

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
OBJECT = {"type": "object"}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{x}/schema#"} for x in (4, 7))
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def closed(**properties):
    return OBJECT | {"properties": properties, "additionalProperties": False}


def answers(schema, count=12):
    start, random = shared_grammars().matcher(request(json_schema=schema)), Random(0)
    return start, list(filter(None, (draw(start, random) for _ in range(count))))


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (OBJECT | {"propertyNames": TEXT, "additionalProperties": WHOLE}, [{"a": 1}, {"a": "b"}]),
        (OBJECT | {"propertyNames": TEXT | {"enum": ["a", "b"]}}, [{"a": 1, "b": 2}, {"c": 1}]),
        (OBJECT | {"propertyNames": {"anyOf": [{"const": "a"}]}}, [{"a": 1}, {"b": 1}]),
        (OBJECT | {"propertyNames": {"pattern": "^x-"}}, [{"x-a": 1}, {"a": 1}]),
        (closed(a=WHOLE, bcd=WHOLE) | {"propertyNames": {"maxLength": 2}}, [{"a": 1}, {"bcd": 1}]),
        (closed(at=TEXT | {"format": "path"}), [{"at": "/a b"}, {"at": 1}]),
        (closed(format=TEXT | {"nullable": True}, x={"not": {}}), [{"format": ""}, {"x": 1}]),
        ({"anyOf": [{"not": {}}, WHOLE]}, [1, "a"]),
        ({"type": "array", "items": WHOLE, "uniqueItems": False}, [[1, 1], ["a"]]),
        (
            {"type": "array", "items": {"enum": [*"abcde"]}, "uniqueItems": True},
            [[*"eca"], [*"aa"]],
        ),
        ({"oneOf": [{"$ref": "#/$defs/t"}, WHOLE], "$defs": {"t": TEXT}}, ["a", None]),
        ({"oneOf": [WHOLE | {"maximum": 5}, WHOLE | {"minimum": 3}]}, [2, 6, 4]),
        (
            closed(a=WHOLE, b=WHOLE) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}],
        ),
        (
            closed(kind={"enum": ["a", "ab"]}, n=WHOLE)
            | {"if": {"properties": {"kind": {"const": "a"}}}, "then": {"required": ["n"]}},
            [{"kind": "ab"}, {"kind": "a", "n": 1}, {"kind": "a"}],
        ),
        (TEXT | {"not": {"enum": ["", "a.", "]"]}}, ["a", "a.b", "", "a.", "]"]),
        (closed(a=WHOLE) | {"minProperties": 1}, [{"a": 1}, {}]),
        (
            OBJECT
            | {"allOf": [{"properties": {x: WHOLE}} for x in "ab"], "unevaluatedProperties": False},
            [{"a": 1, "b": 2}, {"c": 1}],
        ),
        (
            {"$id": "Node"} | closed(next={"$ref": "Node"}, n={"$ref": "#/properties/m"}, m=WHOLE),
            [{"next": {"n": 1}}, {"next": {"n": "a"}}],
        ),
        (
            DRAFT_7 | closed(a=WHOLE, b=WHOLE) | {"dependencies": {"a": ["b"]}},
            [{"b": 1}, {"a": 1, "b": 1}, {"a": 1}],
        ),
        (
            DRAFT_7 | {"type": "array", "items": [WHOLE], "additionalItems": TEXT},
            [[1, "a"], [1, 1]],
        ),
        (DRAFT_4 | WHOLE | {"minimum": 0, "exclusiveMinimum": True}, [1, 0]),
        (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**60), 2**63]),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, [1.5, -1]),
        (TEXT | {"minLength": 1.0, "maxLength": 2**53}, ["a", ""]),
        (TEXT | {"pattern": ZOD_EMAIL}, ["a.b@c.de", ".a@c.de", "a..b@c.de"]),
        (TEXT | {"pattern": "^(?=.*[0-9])(?=.*a)[a-c0-9]{3}$"}, ["b1a", "abc"]),
    ],
)
def test_a_rewritten_schema_takes_what_jsonschema_takes(schema, values):
    oracle = jsonschema.validators.validator_for(schema)(schema)
    start, texts = answers(schema)
    assert texts
    for text in texts:
        oracle.validate(json.loads(text))
    verdicts = list(map(oracle.is_valid, values))
    assert [takes(start, json.dumps(x)) for x in values] == verdicts
    assert set(verdicts) == {True, False}


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"
    at: Path = Path()
    price: Annotated[Decimal, pydantic.Field(ge=0, le=9)] = Decimal(0)


class Twig(pydantic.BaseModel, extra="forbid"):
    kind: Literal["twig", "bough"] = "twig"
    tip: "Part | None" = None
    sizes: dict[Literal["s", "m"], bool] = {}


Part = Annotated[Leaf | Twig, pydantic.Field(discriminator="kind")]


def test_pydantics_recursive_union_with_default_tags_always_gets_its_tag():
    schema = pydantic.TypeAdapter(Part).json_schema()
    start, texts = answers(schema, 30)
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert {json.loads(text)["kind"] for text in texts} == {"leaf", "twig", "bough"}
    assert takes(start, '{"kind": "twig", "tip": {"kind": "leaf", "at": "a"}}')
    assert not takes(start, '{"at": "a"}')


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"oneOf": [WHOLE, {"type": "number"}]}, "oneOf would have to rule out the type integer"),
        ({"not": {"pattern": "a"}}, "not would have to rule out pattern"),
        ({"contains": WHOLE}, "contains"),
        ({"propertyNames": {"format": "date"}}, "propertyNames with the format date"),
        ({"multipleOf": 65536, "allOf": [{"multipleOf": 65537}]}, "several multipleOf"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"pattern": "^(?=a)b|c"}, "look-ahead"),
        ({"const": 2**53 + 1}, "enum or const"),
        ({"$ref": "#/$defs/lost"}, r"\$ref '#/\$defs/lost'"),
        ({"$dynamicRef": "#a"}, r"\$dynamicRef"),
        ({"required": "a"}, "required cannot be 'a'"),
        ({"$ref": "#"}, "no answer obeys it"),
    ],
)
def test_what_has_no_exact_rewrite_is_refused_by_name(schema, named):
    with pytest.raises(InvalidRequest, match=f"json_schema: cannot be enforced: .*{named}"):
        shared_grammars().matcher(request(json_schema=schema))


def test_a_random_schema_is_refused_or_else_enforced_exactly():
    ended = 0
    for seed in range(200):
        random = Random(seed)
        schema = random_document(random)
        try:
            start = shared_grammars().matcher(request(json_schema=schema))
        except InvalidRequest:
            continue
        oracle = jsonschema.Draft202012Validator(schema)
        for text in filter(None, (draw(start, random, 60) for _ in range(4))):
            assert oracle.is_valid(json.loads(text)), (seed, text)
            ended += 1
        for value in VALUES if '"date"' not in json.dumps(schema) else ():
            text = json.dumps(value, ensure_ascii=False)
            assert takes(start, text) == oracle.is_valid(value), (seed, text)
    assert ended > 400


def test_a_damaged_schema_is_served_or_refused_and_raises_nothing_else():
    def places(node):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            if isinstance(node[key], list | dict):
                yield from places(node[key])

    junk = [*VALUES, -1e308, 10**400, "#", "http://[", "\ud800", [[]], [{}], {"$id": "//["}]
    for seed in range(200):
        random = Random(seed)
        schema = json.loads(json.dumps(random_document(random)))
        node, key = random.choice(list(places(schema)))
        node[key] = random.choice(junk)
        with contextlib.suppress(InvalidRequest):
            shared_grammars().matcher(request(json_schema=schema))


def test_a_random_pattern_is_refused_or_else_obeyed():
    ended = 0
    for seed in range(100):
        random = Random(seed)
        pattern = random_pattern(random)
        with contextlib.suppress(InvalidRequest):
            start = shared_grammars().matcher(request(regex=pattern))
            for text in filter(None, (draw(start, random, 16) for _ in range(4))):
                assert re.fullmatch(pattern, text), (seed, text)
                ended += 1
    assert ended > 200
