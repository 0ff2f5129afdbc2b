"""An answer that the prompt has begun. Prefill and output must be valid as a whole."""

import json
import re
from random import Random

import jsonschema
import pytest

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.request import ReplyForm

from support.engines import drain, load
from support.grammars import draw, request, shared_grammars, takes


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


SHORT = {"type": "string", "maxLength": 20}
SCHEMA = record(
    city=SHORT,
    size={"type": "integer", "minimum": 10, "maximum": 9999},
    sights={"type": "array", "items": record(open={"type": "boolean"}, name=SHORT), "maxItems": 2},
)
SIGHTS = [{"name": "<tool_call>", "open": True}, {"name": "", "open": False}]
VALUE = {"size": 120, "sights": SIGHTS, "city": 'a: "b",  {\n'}
TOOLS = ReplyForm(tools=[("go", json.dumps(record(to=SHORT)))], must_call=True)
CALL = '{"name": "go", "parameters": {"to": "a"}}'


def completions(prefill, count=3, special_markers=True, **fields):
    start, random = (
        shared_grammars(special_markers).matcher(request(prefill=prefill, **fields)),
        Random(0),
    )
    outputs = [draw(start, random, 600) for _ in range(count)]
    texts = [prefill + x for x in outputs if x is not None]
    assert texts
    return texts


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(VALUE, indent=2),
        " \t" + json.dumps(VALUE, separators=(" ,\r\n", " :")).replace("0", "0 ") + "\n",
    ],
)
def test_json_may_be_cut_anywhere_in_any_layout_and_order(text):
    for end in range(1, len(text) + 1):
        for whole in completions(text[:end], 1, json_schema=SCHEMA):
            jsonschema.validate(json.loads(whole), SCHEMA)


def test_escapes_count_as_the_characters_that_they_spell():
    schema = {"enum": ["é/🦉!"]}
    assert json.loads(completions(r'"\u00e9\/\ud83e\udd89', json_schema=schema)[0]) == "é/🦉!"


def test_a_number_that_white_space_has_ended_gets_no_more_digits():
    assert set(completions("12 ", 9, json_schema={"type": "number"})) == {"12 "}
    assert len(set(completions("12", 9, json_schema={"type": "number"}))) > 1


def test_a_pattern_or_a_choice_goes_on_from_the_very_text():
    assert all(re.fullmatch(r"a  \d{3}", x) for x in completions("a  1", regex=r"a  \d{3}"))
    assert set(completions("ow", 20, choice=["owl", "owlet", "hen"])) == {"owl", "owlet"}


@pytest.mark.parametrize("special_markers", [False, True])
@pytest.mark.parametrize(
    "prefill",
    [
        "<tool_call>",
        "\n<tool_call>\n",
        '<tool_call>{\n "name" : "g',
        '<tool_call>\n{"name": "go", "arguments": {"to": "</tool_call>',
        '<tool_call> {"name":"go","arguments":{"to":""} } </tool_call> <tool_call>',
    ],
)
def test_a_call_goes_on_from_its_marker(prefill, special_markers):
    for text in completions(prefill, 3, special_markers, form=TOOLS):
        rest = text
        while rest := rest.strip():
            call, end = json.JSONDecoder().raw_decode(
                rest := rest.removeprefix("<tool_call>").strip()
            )
            assert (call["name"], list(call["arguments"])) == ("go", ["to"])
            before, closed, rest = rest[end:].partition("</tool_call>")
            assert (before.strip(), closed) == ("", "</tool_call>")


@pytest.mark.parametrize("special_markers", [False, True])
def test_text_may_lead_up_to_a_call(special_markers):
    form = TOOLS._replace(must_call=False, many_calls=False)
    for text in completions("I  will. <tool_call>", 3, special_markers, form=form):
        body = re.fullmatch(r"(?s)I  will\. <tool_call>(.*)</tool_call>", text)[1]
        assert json.loads(body)["name"] == "go"


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("many", [False, True])
def test_bare_calls_are_parted_by_semicolons_if_there_may_be_many(many, must_call):
    form = TOOLS._replace(tool_format="llama", many_calls=many, must_call=must_call)
    start = shared_grammars().matcher(request(form))
    assert (takes(start, CALL), takes(start, f"{CALL}; {CALL}")) == (True, many)
    if many:
        assert takes(shared_grammars().matcher(request(form, f"{CALL} ;\n{{")), CALL[1:])


@pytest.mark.parametrize(
    ("prefill", "fields"),
    [
        ("Sure: {", {"json_schema": SCHEMA}),
        ('{"town": ', {"json_schema": SCHEMA}),
        ('{"size": 1 2', {"json_schema": SCHEMA}),
        ('{"size": 1 ', {"json_schema": SCHEMA}),
        ('{"a": 1. ', {"json_object": True}),
        ('{"a": tr ', {"json_object": True}),
        ('{"a": "\n', {"json_object": True}),
        ("{} {", {"json_object": True}),
        ("{}" + " 1" * 999, {"json_object": True}),
        (" a", {"regex": "a+"}),
        ("owls", {"choice": ["owl"]}),
        ('<tool_call>{"name": "stay', {"form": TOOLS}),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_prefill_that_no_answer_starts_with_is_refused(prefill, fields):
    with pytest.raises(InvalidRequest, match=r"continue_final_message: no answer .* starts with"):
        shared_grammars().matcher(request(prefill=prefill, **fields))


def test_a_prefill_has_a_limit():
    with pytest.raises(InvalidRequest, match="the limit is 262,144 characters"):
        shared_grammars().matcher(request(prefill="a" * 262_145, regex="a+"))


def test_an_engine_goes_on_from_a_prefill_and_resumes_with_the_same_tokens(tiny):
    engine, prefill = load(tiny[1]), '{\n  "size": 12 '
    asked = request(prefill=prefill, json_schema=SCHEMA, seed=3, max_tokens=400)
    engine.add(asked)
    outputs = drain(engine)
    jsonschema.validate(json.loads(prefill + "".join(x.text for x in outputs)), SCHEMA)
    tokens = [x.token_ids[0] for x in outputs]
    engine.add(asked._replace(resumed=[tokens[:5]]))
    assert [x.token_ids[0] for x in drain(engine)] == tokens[5:]
