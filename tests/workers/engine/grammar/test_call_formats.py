"""A format's grammar and parser agree: all that the one allows, the other reads as valid."""

import json
import random

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.common.text.formats import CALL_FORMATS, REASONING_FORMATS
from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.request import ReplyForm
from volery.workers.engine.grammar import Grammars
from volery.workers.engine.grammar.matcher import compute_masks

from support.grammars import END, random_document, request, takes

WORDS = ["\n</parameter>\n", "</function>\n", '<|"|>', "True", "None", "null", "12", '"', "]", "}"]
PIECES = [bytes([x]) for x in range(256)] + [b""] + [x.encode() for x in WORDS]
TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
}
VALUES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "pattern": "^[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": 3, "maximum": 20},
    {"type": ["boolean", "null"]},
    {"enum": ["1", "true", 2, None]},
    {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 50}]},
    {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
    {"$ref": "#/$defs/word"},
    {"$ref": "#/$defs/tree"},
    {"type": "object", "additionalProperties": {"type": "number"}},
    {},
]


@pytest.fixture(scope="module")
def grammars():
    return Grammars(Vocabulary(PIECES, {END: "<|eos|>"}, []), [END])


def arguments_with(value, **more):
    properties = {"a": {"type": "boolean"}, "v": value, "z z": {"const": "0"}}
    definitions = {"word": {"type": "string", "enum": ["5", "x"]}, "tree": TREE}
    return {
        "type": "object",
        "properties": properties,
        "required": ["v"],
        "$defs": definitions,
    } | more


def start_of(grammars, name, schema):
    return grammars.matcher(
        request(ReplyForm("none", [("f", json.dumps(schema))], name, True, False))
    )


def draw(start, rng):
    matcher, text = start.deep_copy(), b""
    for _ in range(300):
        bits = int.from_bytes(compute_masks([matcher])[0], "little")
        tokens = [x for x in range(len(PIECES)) if bits >> x & 1]
        if matcher.is_error():
            return None
        words = [x for x in tokens if x >= END]
        if (token := rng.choice(words if words and rng.random() < 0.4 else tokens)) == END:
            return text.decode()
        matcher.consume_token(token)
        text += PIECES[token]
    return None


def parse(name, schema, pieces):
    parser, content, calls = CALL_FORMATS[name].parser({"f": schema}), "", {}
    for i, piece in enumerate(pieces, 1):
        text, deltas = parser.push(piece, i == len(pieces))
        content += text
        for delta in deltas:
            calls.setdefault(delta["index"], []).append(delta["function"]["arguments"])
    return content, ["".join(x) for x in calls.values()], parser.whole


def check_draws(start, name, schema, count):
    rng = random.Random(0)
    texts = list(filter(None, (draw(start, rng) for _ in range(count))))
    for text in texts:
        content, (arguments,), whole = parse(name, schema, [text])
        assert (content, whole) == ("", True), text
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments)), (
            text,
            schema,
        )
    return len(texts)


@pytest.mark.parametrize("value", VALUES, ids=json.dumps)
@pytest.mark.parametrize("name", ["qwen-xml", "gemma"])
def test_every_call_that_a_grammar_allows_is_valid(grammars, name, value):
    schema = arguments_with(value)
    assert check_draws(start_of(grammars, name, schema), name, schema, 12) >= 3


@pytest.mark.parametrize("name", ["qwen-xml", "gemma"])
def test_a_random_schema_is_held_or_refused(grammars, name):
    checked = 0
    for seed in range(120):
        document = random_document(random.Random(seed))
        if "nullable" in json.dumps(document):  # which the oracle does not know
            continue
        schema = arguments_with(document["allOf"][0], **{"$defs": document["$defs"]})
        try:
            start = start_of(grammars, name, schema)
        except InvalidRequest:
            continue
        checked += check_draws(start, name, schema, 3)
    assert checked > 50


def xml(text):
    return (
        f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "\n  two\nlines\n", "\n  two\nlines\n"),
        ({"type": "string"}, "", ""),
        ({"$ref": "#/$defs/word"}, "5", "5"),
        ({"type": "string", "format": "uri"}, "ws://a.b:1/c?d=%20#e", "ws://a.b:1/c?d=%20#e"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "{ code", "{ code"),
    ],
)
def test_an_xml_value_has_its_schemas_type(grammars, value, text, expected):
    schema = arguments_with(value)
    assert parse("qwen-xml", schema, [*xml(text)]) == ("", [json.dumps({"v": expected})], True)
    assert takes(start_of(grammars, "qwen-xml", schema), xml(text))


@pytest.mark.parametrize(
    ("name", "value", "keyword"),
    [
        ("qwen-xml", {"type": "string", "format": "ipv6"}, "ipv6"),
        ("gemma", {"type": "array", "prefixItems": [{"type": "null"}]}, "prefixItems"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(grammars, name, value, keyword):
    with pytest.raises(InvalidRequest, match=keyword):
        start_of(grammars, name, arguments_with(value))


PARTS = {
    "qwen-xml": ["<tool_call>\n<function=f>", "<parameter=v>", "</parameter>", "</function>"],
    "gemma": ["<|tool_call>call:f{", "v:", "[", "]", ","],
    "mistral": ["[TOOL_CALLS]f[ARGS]{", "f"],
    "phi": ['<|tool_call|>[{"name": "f"}', ', {"name": "g"}', "]"],
    "harmony": ["<|call|>f<|message|>{", "<|call|>g<|message|>"],
}


@given(st.data(), st.sampled_from(list(PARTS)), st.sampled_from(VALUES), st.integers(1, 9))
def test_calls_are_found_alike_however_the_text_is_cut(data, name, value, size):
    words = [*PARTS[name] * 3, *CALL_FORMATS[name].markers, *'\n a1{}"\\<']
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=12)))
    content, calls, _ = whole = parse(name, arguments_with(value), [text])
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert parse(name, arguments_with(value), [*pieces, ""]) == whole
    assert calls or content == text or name == "harmony"


@given(st.data(), st.integers(1, 9))
def test_channels_are_parted_alike_however_the_text_is_cut(data, size):
    harmony = REASONING_FORMATS["harmony"]
    words = [*harmony.markers, "<|channel|>analysis<|message|>", " to=functions.f", "a", "<|"]
    text = "".join(data.draw(st.lists(st.sampled_from(words), max_size=12)))
    whole, cut = (harmony.splitter(ReplyForm(tool_format="harmony")) for _ in range(2))
    pieces = [cut.push(text[at : at + size], False) for at in range(0, len(text), size)]
    assert tuple(map("".join, zip(*pieces, cut.push("", True), strict=True))) == whole.push(
        text, True
    )


def test_half_a_surrogate_pair_stays_an_escape():
    text = r'<tool_call>{"arguments": {"v": "é\ud800"}, "name": "f"}</tool_call>'
    assert parse("hermes", {}, [text]) == ("", [r'{"v": "é\ud800"}'], True)


def test_blanks_in_reasoning_wait_for_what_follows_them():
    splitter = REASONING_FORMATS["think"].splitter(ReplyForm(reasoning="begun"))
    found = [splitter.push(x, False) for x in ("a", "\n", " ", "b", "\n", "</think>", "c", " ")]
    assert [x for x in found if any(x)] == [("a", ""), ("\n b", ""), ("", "c"), ("", " ")]


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "object"}, "{año:1,first name:null}", {"año": 1, "first name": None}),
    ],
)
def test_gemma_may_write_what_its_template_writes(grammars, value, text, expected):
    schema, call = arguments_with(value), f"<|tool_call>call:f{{v:{text}}}<tool_call|>"
    assert takes(start_of(grammars, "gemma", schema), call)
    assert json.loads(parse("gemma", schema, [*call])[1][0]) == {"v": expected}


@pytest.mark.parametrize("many", [False, True])
def test_a_line_break_after_an_xml_call_forces_no_further_call(grammars, many):
    form = ReplyForm("none", [("f", json.dumps(arguments_with({})))], "qwen-xml", True, many)
    start = grammars.matcher(request(form))
    assert takes(start, f"{xml(1)}\n")
    assert takes(start, f"{xml(1)}\n{xml(2)}\n") == many


def test_all_of_a_calls_parameters_share_one_bound_on_the_reading_of_its_schema():
    schema = {"anyOf": [{"additionalProperties": {"type": "string"}}] * 1000}
    values = "".join(f"<parameter=p{i}>1</parameter>" for i in range(200))
    _, (arguments,), _ = parse("qwen-xml", schema, [f"<tool_call><function=f>{values}</function>"])
    assert (json.loads(arguments)["p0"], json.loads(arguments)["p199"]) == ("1", 1)
