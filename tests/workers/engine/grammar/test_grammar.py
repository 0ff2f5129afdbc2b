"""Structured output, judged by jsonschema and by Python's own regular expressions."""

import json
import re
import threading

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.client import Client
from volery.common.text.formats.think import THINK
from volery.protos.api.request import ReplyForm
from volery.workers import Engine, EngineOptions, InvalidRequest, Request, SamplingParams
from volery.workers.engine.grammar import Grammars

from support.engines import assert_idle, drain, greedy, ids, load
from support.models import EOS, REAL_MODEL
from support.servers import LocalCluster


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


SHORT = {"type": "string", "maxLength": 8}
SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", 'sad "so"', "好", None, 3]}, sure={"type": "boolean"}),
    {"type": "array", "items": {"type": "number", "minimum": -1, "maximum": 1}, "maxItems": 2},
    record(day={"type": "string", "format": "date"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    {"anyOf": [record(ok={"const": True}), record(why=SHORT)]},
    {"$defs": {"n": record(next={"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]})}}
    | {"$ref": "#/$defs/n"},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 500, "multipleOf": 5}]},
    record(a=SHORT, b={"type": ["integer", "null"], "maximum": 9, "minimum": 0}) | {"required": []},
]


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny[1], kv_tokens=16_384)


@pytest.mark.parametrize("model", ["tiny", pytest.param("real", marks=pytest.mark.slow)])
def test_of_200_sampled_answers_each_that_ends_by_itself_validates(engine, model):
    if model == "real":
        engine = Engine.load(REAL_MODEL, EngineOptions(device="cpu", kv_tokens=16_384))
    params = [SamplingParams(json_schema=x, n=20, seed=1, max_tokens=48) for x in SCHEMAS]
    outputs = engine.generate([ids(4)] * len(SCHEMAS), params)
    ended = [(x.text, SCHEMAS[int(x.request_id)]) for x in outputs if x.finish_reason == "stop"]
    for text, schema in ended:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len(outputs) == 200
    assert len(ended) >= 150
    assert len({text for text, _ in ended}) >= 80


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2}/(é|🦉)+\.\n?"}, r"[0-9]{2}/(é|🦉)+\.\n?"),
        ({"regex": ""}, ""),
        ({"choice": ['a"b', "a|b", "\\ /x/\n", "🦉", "a"]}, r'a"b|a\|b|\\ /x/\n|🦉|a'),
        ({"choice": [f"label {i}" for i in range(3000)]}, r"label \d+"),
        ({"choice": ["<|eos|>"]}, r"<\|eos\|>"),
        ({"json_object": True, "logit_bias": {ord("}"): 12}}, r"(?s)\{.*\}"),
    ],
)
def test_the_other_kinds_hold_beside_a_free_request(engine, constraint, pattern):
    (alone,) = engine.generate([ids(9)], greedy(9))
    params = SamplingParams(n=8, seed=0, max_tokens=200, **constraint)
    free, *held = engine.generate([ids(9), ids(5)], [greedy(9), params])
    assert free.token_ids == alone.token_ids
    assert (ended := [x for x in held if x.finish_reason == "stop"])
    assert all(re.fullmatch(pattern, x.text) and x.token_ids[-1] == EOS for x in ended)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json_schema": "{"}, "json_schema: is not valid JSON"),
        ({"json_schema": "[]"}, "json_schema: must be a JSON object"),
        ({"json_schema": '{"a":' * 70 + "1" + "}" * 70}, "nested more than 64"),
        ({"json_schema": "[" * 100_000}, "nested more than 64"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "enforced: .*uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema: cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": {"enum": [{str(i): 1} for i in range(3000)]}}, "cannot be enforced"),
        ({"regex": "(a"}, "regex: cannot be enforced"),
        ({"regex": "a(?=b)"}, "regex: cannot be enforced"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice: give only one"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos: cannot be combined with regex"),
    ],
)
def test_what_cannot_be_enforced_is_refused(engine, constraint, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.add(Request("r", [1], SamplingParams(**constraint)))
    assert_idle(engine)


def test_a_grammar_that_fails_midway_fails_its_request_alone(engine):
    engine.add(Request("free", ids(3), greedy(5)))
    engine.add(Request("held", ids(3), SamplingParams(regex="a{9}")))
    engine.step()
    next(iter(engine._requests["held"])).sampling.matcher.consume_token(ord("b"))
    last = {output.request_id: output for output in drain(engine)}
    assert (last["free"].finish_reason, last["held"].error[:18]) == ("length", "the grammar failed")
    assert_idle(engine)


def test_others_are_served_while_a_grammar_compiles(tiny, monkeypatch):
    compiling, done, compile_ = threading.Event(), threading.Event(), Grammars._compile

    def slowly(*args):
        compiling.set()
        assert done.wait(30)
        return compile_(*args)

    monkeypatch.setattr(Grammars, "_compile", slowly)
    with LocalCluster(tiny[1]) as cluster, Client(cluster.address) as client:
        texts = []
        held = threading.Thread(target=lambda: texts.append(client.generate("x", choice="ab").text))
        held.start()
        assert compiling.wait(30)
        assert len(client.generate("y", max_tokens=5, ignore_eos=True, timeout=20).token_ids) == 5
        done.set()
        held.join()
    assert texts == ["ab"]


fragments = st.sampled_from(["<think>", "</think>", "<", "</thi", "nk>", "\n", " ", "a"])


@given(st.lists(fragments, max_size=9), st.booleans(), st.integers(1, 4))
def test_reasoning_is_parted_alike_however_the_text_is_cut(parts, begun, size):
    text, splitter = "".join(parts), THINK.splitter(ReplyForm("begun" if begun else "allowed"))
    opening = "" if begun else r"\s*<think>"
    match = re.fullmatch(rf"(?s){opening}\n*(.*?)\n*(?:</think>\n*(.*)|\Z)", text)
    pieces = [splitter.push(text[at : at + size], False) for at in range(0, len(text), size)]
    joined = tuple(map("".join, zip(*pieces, splitter.push("", True), strict=True)))
    assert joined == (match.groups("") if match else ("", text))
