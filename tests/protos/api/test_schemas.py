"""The checks of a schema that run on the router's loop."""

import json
import math
from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.schemas import MAX_SCHEMA_CHARACTERS, check_schema, schema_text


def nested(depth, inner=1):
    for _ in range(depth):
        inner = {"a": inner}
    return inner


def doubled(times):
    """Small in memory, and vast as text."""
    value = [1]
    for _ in range(times):
        value = [value, value]
    return {"enum": value}


def cyclic():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(1000), "nested more than 64"),
        (cyclic, "nested more than 64"),
        (lambda: doubled(60), "up to 262,144"),
        (lambda: {"enum": [0] * 1_000_000}, "up to 262,144"),
        (lambda: {"title": "é" * 50_000}, "up to 262,144"),
        (lambda: {"const": 1 << 2_000_000}, "up to 262,144"),
        (lambda: {"maximum": math.inf}, "not valid JSON"),
        (lambda: {"enum": {1, 2}}, "not valid JSON: it holds a set"),
        (lambda: {(1, 2): 3}, "not valid JSON"),
    ],
)
def test_a_mapping_that_is_no_legal_schema_is_refused_by_name(make, message):
    with pytest.raises(InvalidRequest, match=f"^tools: .*{message}"):
        schema_text("tools", make())


def test_any_mapping_up_to_the_limits_becomes_its_json():
    assert schema_text("s", MappingProxyType({"a": MappingProxyType({})})) == '{"a": {}}'
    longest = {"a": [0] * ((MAX_SCHEMA_CHARACTERS - 7) // 3)}
    assert len(schema_text("s", longest)) == MAX_SCHEMA_CHARACTERS


@given(st.text('[]{}"\\a', max_size=12), st.integers(62, 65))
def test_both_checks_count_depth_alike_whatever_the_strings_hold(text, depth):
    schema = {text: text, "deep": nested(depth - 1, text)}
    for check in (lambda: check_schema("s", json.dumps(schema)), lambda: schema_text("s", schema)):
        if depth <= 64:
            check()
        else:
            with pytest.raises(InvalidRequest, match="nested more than 64"):
                check()


@pytest.mark.parametrize(
    "text", ['{"maximum": NaN}', '{"title": "\ud800"}', '{"a": 1' + "0" * 9999]
)
def test_what_only_python_reads_as_json_is_refused(text):
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        check_schema("s", text)
