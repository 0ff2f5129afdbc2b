"""Tool calls, reasoning and structured output, through the official `openai` package."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from volery.client import Client
from volery.common.text.formats.hermes import HERMES
from volery.common.text.formats.llama import LLAMA

from support.chats import (
    ASK,
    BARE,
    TAGGED,
    Ventriloquist,
    answer,
    call,
    chat_tokenizer,
    serve,
    tool,
)

PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}


TOOLS = [tool("sky", at={"enum": ["Oslo", 'a"}']}), tool("add", n={"enum": [1, 2]})]
SKY, ADD = '{"at": "a\\"}"}', '{"n": 2}'


@pytest.fixture(scope="module", params=[None, "added", "special"])
def served(request, tmp_path_factory):
    cluster, tokenizer = serve(
        tmp_path_factory.mktemp("chat"), chat_tokenizer(TAGGED, request.param)
    )
    with cluster:
        yield cluster, tokenizer


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        ("<think>\nhm\n</think>\n\nSo.", {}, ("hm", "So.", [], "stop")),
        (
            "hm</think>So.",
            {"extra_body": {"chat_template_kwargs": {"begin": True}}},
            ("hm", "So.", [], "stop"),
        ),
        ("<think>x", {"extra_body": PLAIN}, ("", "<think>x", [], "stop")),
        (
            "<think>{x</think>\n\nno",
            {"extra_body": {"guided_choice": ["no"]}},
            ("{x", "no", [], "stop"),
        ),
        (
            f"Wait.\n{call('sky', SKY)}\n{call('add', ADD)}",
            {"tools": TOOLS},
            ("", "Wait.", [("sky", SKY), ("add", ADD)], "tool_calls"),
        ),
        (call("other", "{}"), {"tools": TOOLS}, ("", call("other", "{}"), [], "stop")),
        (
            call("add", ADD),
            {"tools": TOOLS, "tool_choice": "none"},
            ("", call("add", ADD), [], "stop"),
        ),
        (
            f"<think>hm</think>{call('add', ADD)}",
            {"tools": TOOLS, "tool_choice": "required"},
            ("hm", "", [("add", ADD)], "tool_calls"),
        ),
        (
            f"So {call('add', ADD)}\n{call('add', ADD)}",
            {"tools": TOOLS, "parallel_tool_calls": False},
            ("", "So", [("add", ADD)], "tool_calls"),
        ),
        (
            f"<think>I use <tool_call>.</think>{call('add', ADD)}",
            {"tools": TOOLS, "parallel_tool_calls": False},
            ("I use <tool_call>.", "", [("add", ADD)], "tool_calls"),
        ),
        (
            "<think>Hm.</think>So.",
            {"extra_body": {"guided_regex": r"[^.]{1,20}\."}},
            ("Hm.", "So.", [], "stop"),
        ),
        (
            '<tool_call>{"name": "add", "arguments": {"n": 2</tool_call>Done',
            {"tools": TOOLS},
            ("", "Done", [("add", '{"n": 2')], "stop"),
        ),
        ("No call.", {"tools": TOOLS, "parallel_tool_calls": False}, ("", "No call.", [], "stop")),
    ],
)
def test_what_the_model_says_goes_to_its_field(served, monkeypatch, said, options, expected):
    if (
        "<tool_call>" in expected[0]
        and served[1].added_tokens_decoder.get(302, AddedToken("")).special
    ):
        pytest.skip("under a grammar, reasoning has no special tokens")
    Ventriloquist(served[1], monkeypatch).say(said)
    assert answer(served[0], **options) == expected


def test_grpc_parts_the_reasoning_too(served, monkeypatch):
    Ventriloquist(served[1], monkeypatch).say("<think>hm</think>{}")
    with Client(served[0].address) as client:
        reply = client.chat(ASK["messages"], json_schema={"type": "object"})
    assert (reply.reasoning, reply.text) == ("hm", "{}")


def assert_held_to_schemas(cluster, **options):
    schemas = {x["function"]["name"]: x["function"]["parameters"] for x in TOOLS}
    named = {"type": "function", "function": {"name": "sky"}}
    for seed, choice in enumerate(["required", named] * 3):
        _, content, calls, reason = answer(
            cluster, tools=TOOLS, tool_choice=choice, seed=seed, logit_bias={"257": 50}, **options
        )
        assert (content, reason, len(calls)) == ("", "tool_calls", 1)
        assert choice == "required" or calls[0][0] == "sky"
        jsonschema.validate(json.loads(calls[0][1]), schemas[calls[0][0]])


def test_a_random_model_is_held_to_a_required_or_named_call(served):
    assert_held_to_schemas(served[0], extra_body=PLAIN)


def test_llamas_form_of_calls(tmp_path, monkeypatch):
    cluster, tokenizer = serve(tmp_path, chat_tokenizer(BARE))
    with cluster:
        assert_held_to_schemas(cluster)
        model = Ventriloquist(tokenizer, monkeypatch)
        model.say(f'{{"name": "add", "parameters": {ADD}}}')
        assert answer(cluster, tools=TOOLS) == ("", "", [("add", ADD)], "tool_calls")
        model.say('{"city": "Oslo"}')
        either = {"tools": TOOLS, "response_format": {"type": "json_object"}}
        assert answer(cluster, **either) == ("", '{"city": "Oslo"}', [], "stop")
        for text in ('{"name": "Ada"}', " Hello {"):
            model.say(text)
            assert answer(cluster, tools=TOOLS) == ("", text, [], "stop")


def test_a_reply_goes_back_into_the_conversation_and_tools_stay_text(served, monkeypatch):
    cluster, tokenizer = served
    Ventriloquist(tokenizer, monkeypatch).say(f"<think>hm</think>{call('add', ADD)}")
    reply = cluster.openai().chat.completions.create(**ASK, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "3"}
    body = {"messages": [reply.model_dump(), result], "tools": [tool("f", **{"<|eos|>": {}})]}
    tokens = cluster.post("/tokenize", body)[1]["tokens"]
    assert '{"name": "add", "arguments": {"n": 2}}' in tokenizer.decode(tokens)
    assert tokens.count(tokenizer.eos_token_id) == 3


class Bird(pydantic.BaseModel):
    kind: Literal["owl", "wren"]
    flies: bool | None


def test_the_sdk_parses_a_structured_answer(served):
    reply = served[0].openai().chat.completions.parse(**ASK, response_format=Bird, extra_body=PLAIN)
    assert isinstance(reply.choices[0].message.parsed, Bird)


TEXTS = ["<tool_call>", "</tool_call>", "<tool", "\n", "a", "{", "}", '"', call("f", SKY)]
TEXTS += ['{"name": "f", "arguments": ', '{"arguments": {}, "name": "f"}']


@given(
    st.lists(st.sampled_from(TEXTS), max_size=6),
    st.sampled_from([HERMES, LLAMA]),
    st.integers(1, 9),
)
def test_calls_are_found_alike_however_the_text_is_cut(parts, call_format, size):
    def parse(pieces):
        parser, content, calls = call_format.parser({"f": {}}), "", {}
        for i, piece in enumerate(pieces, 1):
            text, deltas = parser.push(piece, i == len(pieces))
            content += text
            for delta in deltas:
                calls[delta["index"]] = (
                    calls.get(delta["index"], "") + delta["function"]["arguments"]
                )
        return content, calls

    text = "".join(parts)
    content, calls = whole = parse([text])
    assert parse([*(text[at : at + size] for at in range(0, len(text), size)), ""]) == whole
    assert calls or content == text


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (LLAMA, '{"name": "f", "parameters": {}, "type": "function"}; {"name": "f"}'),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f"}'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {} , "id": "}"}\n</tool_call>' * 2),
    ],
)
def test_what_surrounds_a_calls_arguments_is_no_content(call_format, text):
    parser, pieces = call_format.parser({"f": {}}), [text[:14], *text[14:]]
    content = "".join(parser.push(x, i == len(pieces))[0] for i, x in enumerate(pieces, 1))
    assert (content, parser.calls) == ("", 2)
