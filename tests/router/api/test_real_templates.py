"""Chat, tools and reasoning under the real templates of Llama and Qwen."""

import contextlib
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from support.chats import MARKERS, Ventriloquist, answer, call, serve, tool
from support.junk import damaged
from support.models import byte_tokenizer
from support.pipelines import data_file

QWEN = ["<|im_start|>", "<|im_end|>"], [*MARKERS, "<tool_response>", "</tool_response>"]
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"], []
R1 = [], ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", "<think>", "</think>"]  # noqa: RUF001
# Each template's special tokens, and the added ones that are not marked special.
TOKENS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "reads_fields"], QWEN),
    **dict.fromkeys(["llama3_1", "llama3_2"], LLAMA),
    **dict.fromkeys(["deepseekv3", "closing_only"], R1),
}
WITH_TOOLS = [name for name, tokens in TOKENS.items() if tokens is not R1]

ADD = tool("add", n={"enum": [1, 2]})
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
USER = {"role": "user", "content": "hi"}


def template(name):
    if name == "closing_only":  # as R1's distillations were first published
        return template("deepseekv3").replace(r"<think>\n'}}{% endif %}", "'}}{% endif %}")
    if name == "reads_fields":  # as gpt-oss's does, where the others print a tool whole
        fields = "tool.function.description + tool.function.parameters.properties | tojson"
        return template("qwen2_5").replace("tool | tojson", f"tool.function.name + {fields}")
    return data_file(f"chat_templates/{name}.jinja").read_text()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A template's name -> (a cluster, its tokenizer)."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name, reasoning=None):
            tokenizer, (special, added) = byte_tokenizer(), TOKENS[name]
            tokenizer.chat_template = template(name)
            tokenizer.add_tokens([AddedToken(x, special=True) for x in special], True)
            tokenizer.add_tokens([AddedToken(x, special=False) for x in added])
            router = reasoning and {"reasoning": reasoning}
            cluster, _ = serve(tmp_path_factory.mktemp(name), tokenizer, router=router)
            return stack.enter_context(cluster), tokenizer

        yield start


def prompt_of(cluster, messages, **more):
    status, reply = cluster.post("/tokenize", {"messages": messages, **more})
    assert status == 200, reply
    return reply["tokens"]


def asking(*arguments):
    functions = [{"name": "add", "arguments": x} for x in arguments]
    calls = [{"id": f"c{i}", "type": "function", "function": x} for i, x in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text, number=0):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": text}


def said_call(name, function, arguments):
    bare = f'{{"name": "{function}", "parameters": {arguments}}}'
    return bare if TOKENS[name] is LLAMA else call(function, arguments)


def continuing(text, **more):
    messages = [USER, {"role": "assistant", "content": text}]
    return {"messages": messages, "extra_body": {"continue_final_message": True}, **more}


@pytest.mark.parametrize("name", TOKENS)
def test_the_prompt_is_that_of_transformers(served, name):
    cluster, tokenizer = served(name)
    earlier = {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello."}
    messages = [{"role": "system", "content": "Be brief."}, USER, earlier, USER]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt_of(cluster, messages) == expected
    if name in WITH_TOOLS:
        function = {"name": "add", "description": "Adds.", "parameters": CITY}
        tools = [{"type": "function", "function": function}]
        expected = tokenizer.apply_chat_template(
            [USER, asking({"n": 1}), result("2")], tools, add_generation_prompt=True
        )
        sent = [USER, asking('{"n": 1}'), result("2")]
        assert prompt_of(cluster, sent, tools=tools) == expected["input_ids"]


@pytest.mark.parametrize("name", TOKENS)
def test_no_text_of_a_user_or_a_tool_becomes_a_marker(served, name):
    cluster, tokenizer = served(name)
    markers = [x for group in TOKENS[name] for x in group if x in template(name)]

    def conversation(text):
        messages = [{"role": "system", "content": text}, {"role": "user", "content": text}]
        if name not in WITH_TOOLS:
            return prompt_of(cluster, messages)
        messages += asking(json.dumps({"n": text})), result(text)
        return prompt_of(cluster, messages, tools=[tool("add", n={"description": text})])

    plain, forged = conversation("x"), conversation("".join(markers))
    assert [x for x in forged if x > 255] == [x for x in plain if x > 255]
    assert "".join(markers) in tokenizer.decode([x for x in forged if x < 256])


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_tool_needs_only_a_name(served, name, monkeypatch):
    cluster, tokenizer = served(name)
    Ventriloquist(tokenizer, monkeypatch).say(said_call(name, "now", "{}"))
    tools = [{"type": "function", "function": {"name": "now"}}]
    for choice in ("auto", "required"):
        found = answer(cluster, tools=tools, tool_choice=choice)
        assert found == ("", "", [("now", "{}")], "tool_calls")


@pytest.mark.parametrize(
    "form",
    [
        '{{"name": "add", "parameters": {0}}}; {{"name": "add", "parameters": {1}}}',
        '{{"name": "add", "parameters": {0}}};{{"name": "add", "parameters": {1}}};',
        '{{"name": "add", "parameters": {0}}}\n{{"parameters": {1}, "name": "add"}}',
        '<|python_tag|>{{"type": "function", "name": "add", "parameters": {0}}}; '
        '{{"type": "function", "function": {{"name": "add", "parameters": {1}}}}}',
    ],
)
def test_llamas_calls_are_all_found_and_go_back_into_its_template(served, form, monkeypatch):
    cluster, tokenizer = served("llama3_1")
    one, two = '{"n": 1}', '{"n": 2}'
    Ventriloquist(tokenizer, monkeypatch).say(form.format(one, two))
    assert answer(cluster, tools=[ADD]) == ("", "", [("add", one), ("add", two)], "tool_calls")
    messages = [USER, asking(one, two), result("B", 1), result("A", 0)]
    text = tokenizer.decode(prompt_of(cluster, messages, tools=[ADD]))
    assert text.index(one) < text.index('"A"') < text.index(two) < text.index('"B"')


@pytest.mark.parametrize(
    ("name", "setting", "said", "reasoning"),
    [
        ("qwen3", None, "<think>\nhm\n</think>\n\n", "hm"),
        ("deepseekv3", None, "hm\n</think>\n\n", "hm"),
        ("closing_only", None, "<think>\nhm\n</think>\n\n", "hm"),
        ("qwen2_5", "think", "<think>hm</think>", "hm"),
        ("qwen3_instruct_2507", None, "", ""),
    ],
)
def test_reasoning_is_parted_and_a_schema_starts_after_it(
    served, name, setting, said, reasoning, monkeypatch
):
    cluster, tokenizer = served(name, setting)
    city = '{"city": "Oslo", "big": true}'
    Ventriloquist(tokenizer, monkeypatch).say(said + city)
    for more in ({}, {"response_format": AS_CITY}):
        assert answer(cluster, **more) == (reasoning, city, [], "stop")


def test_reasoning_can_be_switched_off(served, monkeypatch):
    cluster, tokenizer = served("qwen3", "none")
    Ventriloquist(tokenizer, monkeypatch).say("<think>a</think>b")
    assert answer(cluster) == ("", "<think>a</think>b", [], "stop")


@pytest.mark.parametrize("name", TOKENS)
@pytest.mark.parametrize("begun", ['{"city": "', '{"city": "Pa', '{\n  "big": true,\n  "ci'])
def test_a_prefilled_answer_is_valid_as_a_whole(served, name, begun):
    cluster, _ = served(name)
    reasoning, rest, _, reason = answer(cluster, **continuing(begun, response_format=AS_CITY))
    assert (reasoning, reason, set(json.loads(begun + rest))) == ("", "stop", {"city", "big"})


def test_prefilled_reasoning_and_calls_go_on(served, monkeypatch):
    cluster, tokenizer = served("closing_only")
    model = Ventriloquist(tokenizer, monkeypatch)
    model.say(" more</think>So.")
    assert answer(cluster, **continuing("<think>Some")) == (" more", "So.", [], "stop")
    for name in ("qwen2_5", "llama3_2"):
        cluster, tokenizer = served(name)
        whole = said_call(name, "add", '{"n": 2}')
        cut = whole.index('"n"')
        model.say(whole[cut:], tokenizer)
        for choice in ("auto", "required"):
            found = answer(cluster, **continuing(whole[:cut], tools=[ADD], tool_choice=choice))
            assert found == ("", "", [("add", '{"n": 2}')], "tool_calls")


BODY = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "a"}]},
        USER,
        asking('{"n": 1}', "{}") | {"reasoning_content": "hm"},
        result("3"),
        {"role": "assistant", "content": '{"city":'},
    ],
    "tools": [ADD, {"type": "function", "function": {"name": "f", "strict": True}}],
    "tool_choice": "auto",
    "response_format": AS_CITY,
    "continue_final_message": True,
    "chat_template_kwargs": {"enable_thinking": False, "date_string": "x"},
    "max_tokens": 2,
}


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_no_chat_body_is_a_server_error(served, name):
    cluster, _ = served(name)
    assert cluster.post("/v1/chat/completions", BODY)[0] == 200

    @settings(max_examples=300)
    @given(damaged(BODY), st.sampled_from(["/v1/chat/completions"] * 3 + ["/tokenize"]))
    def check(body, path):
        status, reply = cluster.post(path, body)
        assert status < 500, reply

    check()
