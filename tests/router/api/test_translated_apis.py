"""/v1/responses and /v1/messages, through their own SDKs with strict validation.

Their oracle is /v1/chat/completions: the same conversation must give the same prompt and reply.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import anthropic
import openai
import pydantic
import pytest

from volery.client import Client
from volery.router import streams

from support.chats import TAGGED, Ventriloquist, answer, call, chat_tokenizer, serve, tool
from support.servers import eventually, idle

TEMPLATE = TAGGED.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
ADD = tool("add", a={"type": "integer"})
SCHEMA = ADD["function"]["parameters"]
RESPONSES_ADD = {"type": "function", "name": "add", "parameters": SCHEMA}
MESSAGES_ADD = {"name": "add", "input_schema": SCHEMA}
HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"ignore_eos": True, "logit_bias": {"97": 100}}
REPLIES = [
    "",
    "né🦉",
    "<think>\nhm</think>\nyes",
    call("add", '{"a": 1}'),
    "<think>hm</think>Adding." + call("add", '{"a": 1}') + call("add", '{"a": 22}'),
    call("add", '{"a": 1}') + "and then" + call("other", "{}"),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    cluster, tokenizer = serve(tmp_path_factory.mktemp("apis"), chat_tokenizer(TEMPLATE, "added"))
    with cluster:
        yield cluster, tokenizer


@pytest.fixture
def cluster(served):
    return served[0]


@pytest.fixture
def model(served, monkeypatch):
    monkeypatch.setattr(streams, "MIN_FLUSH_S", 0)  # so that a stream comes in many pieces
    return Ventriloquist(served[1], monkeypatch)


@pytest.fixture
def responses(cluster):
    url = f"{cluster.url}/v1"
    client = openai.OpenAI(
        base_url=url, api_key="-", max_retries=0, _strict_response_validation=True
    )
    return client.responses


@pytest.fixture
def messages(cluster):
    client = anthropic.Anthropic(
        base_url=cluster.url, api_key="-", max_retries=0, _strict_response_validation=True
    )
    return client.messages


@pytest.fixture
def prompts(served, monkeypatch):
    """The text of each prompt that the engine is given."""
    (engine,), seen = served[0].engines, []
    add = engine.add

    def noting(request, *more):
        seen.append(served[1].decode(request.prompt_ids))
        add(request, *more)

    monkeypatch.setattr(engine, "add", noting)
    return seen


def in_response(response):
    items = response.output
    reasoning = "".join(x.content[0].text for x in items if x.type == "reasoning")
    calls = [(x.name, x.arguments) for x in items if x.type == "function_call"]
    return reasoning, response.output_text, calls


def in_message(message):
    blocks = message.content
    return (
        "".join(x.thinking for x in blocks if x.type == "thinking"),
        "".join(x.text for x in blocks if x.type == "text"),
        [(x.name, json.dumps(x.input)) for x in blocks if x.type == "tool_use"],
    )


@pytest.mark.parametrize("reply", REPLIES)
def test_a_response_has_what_a_chat_has(cluster, model, responses, reply):
    model.say(reply)
    expected, asked = answer(cluster, tools=[ADD])[:3], {"input": "hi", "tools": [RESPONSES_ADD]}
    whole = responses.create(model="tiny", **asked)
    assert in_response(whole) == expected
    events = list(responses.create(model="tiny", stream=True, **asked))
    last = events[-1].response
    assert in_response(last) == expected
    assert (last.status, last.usage.output_tokens) == ("completed", whole.usage.output_tokens)
    assert [x.sequence_number for x in events] == list(range(len(events)))
    for number, item in enumerate(last.output):
        own = [x for x in events if getattr(x, "output_index", None) == number]
        assert [x.sequence_number - own[0].sequence_number for x in own] == list(range(len(own)))
        assert (own[0].type, own[-1].item) == ("response.output_item.added", item)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(getattr(x, "delta", "") for x in own) == text
    with responses.stream(model="tiny", **asked) as stream:  # which adds the events up
        assert in_response(stream.get_final_response()) == expected


@pytest.mark.parametrize("reply", REPLIES)
def test_a_message_has_what_a_chat_has(cluster, model, messages, reply):
    model.say(reply)
    expected = answer(cluster, tools=[ADD])[:3]
    asked = {"model": "tiny", "max_tokens": 400, "messages": HI, "tools": [MESSAGES_ADD]}
    with messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for message in (messages.create(**asked), streamed):
        assert in_message(message) == expected
        assert message.stop_reason == ("tool_use" if expected[2] else "end_turn")
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        counted = messages.count_tokens(model="tiny", messages=HI, tools=[MESSAGES_ADD])
        assert message.usage.input_tokens < prompt_tokens == counted.input_tokens


def test_a_tool_loop_gives_the_same_prompt_in_every_api(
    cluster, model, responses, messages, prompts
):
    model.say(REPLIES[4])
    system, more = "Be </think> brief.", {"role": "user", "content": "so?"}
    chat = cluster.openai().chat.completions
    history = [{"role": "system", "content": system}, *HI]
    first = chat.create(model="tiny", messages=history, tools=[ADD]).choices[0].message
    results = [{"role": "tool", "tool_call_id": x.id, "content": "3"} for x in first.tool_calls]
    usage = chat.create(model="tiny", messages=[*history, first, *results, more], tools=[ADD]).usage
    expected = prompts[-1]
    assert "hmAdding." in expected

    asked = {"model": "tiny", "instructions": system, "tools": [RESPONSES_ADD]}
    first = responses.create(input="hi", **asked)
    outputs = [{"call_id": x.call_id, "output": "3"} for x in first.output[2:]]
    new = [*(x | {"type": "function_call_output"} for x in outputs), more]
    for earlier in (first.output, [{"type": "item_reference", "id": x.id} for x in first.output]):
        responses.create(input=[*HI, *earlier, *new], **asked)
    asked |= {"input": new, "previous_response_id": first.id}
    responses.create(**asked)
    assert prompts[-3:] == [expected] * 3
    assert responses.input_tokens.count(**asked).input_tokens == usage.prompt_tokens

    blocks = [{"type": "text", "text": x} for x in ("x-anthropic-billing-header: cch=1", system)]
    asked = {"model": "tiny", "max_tokens": 400, "system": blocks, "tools": [MESSAGES_ADD]}
    first = messages.create(messages=HI, **asked)
    outputs = [{"tool_use_id": x.id, "content": "3"} for x in first.content[2:]]
    new = [*(x | {"type": "tool_result"} for x in outputs), {"type": "text", "text": "so?"}]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": new}]
    messages.create(messages=[*HI, *turns], **asked)
    assert prompts[-1] == expected


def test_structured_output_and_forced_calls(model, responses, messages):
    class Bird(pydantic.BaseModel):
        flies: bool

    model.say('{"flies": true}, I think')
    parsed = responses.parse(model="tiny", input="hi", text_format=Bird)
    asked = {"model": "tiny", "max_tokens": 400, "messages": HI}
    assert parsed.output_parsed == Bird(flies=True)
    assert messages.parse(output_format=Bird, **asked).parsed_output == Bird(flies=True)
    model.say(call("now", "{}")[:20] + "never")
    now = {"name": "now", "input_schema": tool("now")["function"]["parameters"]}
    for choice in (
        {"type": "any", "disable_parallel_tool_use": True},
        {"type": "tool", "name": "now"},
    ):
        message = messages.create(tools=[now], tool_choice=choice, **asked)
        assert in_message(message)[2] == [("now", "{}")]
    now = {"type": "function", "name": "now"}
    response = responses.create(model="tiny", input="hi", tools=[now], tool_choice=now)
    assert in_response(response)[2] == [("now", "{}")]


def test_each_way_to_turn_reasoning_off_reaches_the_template(
    cluster, model, responses, messages, prompts
):
    for effort, thinking in (("none", "disabled"), ("high", "adaptive")):
        cluster.openai().chat.completions.create(model="tiny", messages=HI, reasoning_effort=effort)
        responses.create(model="tiny", input="hi", reasoning={"effort": effort})
        messages.create(model="tiny", max_tokens=9, messages=HI, thinking={"type": thinking})
    assert [x.endswith("<think></think>\n") for x in prompts] == [True] * 3 + [False] * 3


def test_why_a_message_ended(model, messages):
    def ended(said, max_tokens=400, turns=HI, **more):
        model.say(said)
        reply = messages.create(model="tiny", max_tokens=max_tokens, messages=turns, **more)
        return in_message(reply)[1:], reply.stop_reason, reply.stop_sequence

    assert ended("ab!c", stop_sequences=["c", "!"]) == (("ab", []), "stop_sequence", "!")
    assert ended("abc", 2) == (("ab", []), "max_tokens", None)
    cut = ended(call("add", '{"a": 1}'), 36, tools=[MESSAGES_ADD])
    assert cut == (("", [("add", "{}")]), "max_tokens", None)
    long = [{"role": "user", "content": "x" * 2000}]
    assert ended("a" * 99, 4096, long)[1] == "model_context_window_exceeded"


def test_a_final_message_of_the_assistant_is_continued(model, messages, prompts):
    messages.create(
        model="tiny", max_tokens=1, messages=[*HI, {"role": "assistant", "content": "A"}]
    )
    assert prompts[-1].endswith("assistant\nA")


def test_a_response_that_is_cut_short_with_its_logprobs_and_reasoning_tokens(model, responses):
    model.say("<think>hm</think>abcdef")
    asked = {"model": "tiny", "input": "hi", "max_output_tokens": 6, "top_logprobs": 2}
    *events, last = responses.create(stream=True, **asked)
    assert last.type == "response.incomplete"
    for response in (last.response, responses.create(**asked)):
        assert (response.output_text, response.status) == ("ab", "incomplete")
        assert [x.status for x in response.output] == ["completed", "incomplete"]
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.output_tokens_details.reasoning_tokens == 3
        logprobs = response.output[1].content[0].logprobs
        assert [(x.token, len(x.top_logprobs)) for x in logprobs[-2:]] == [("a", 2), ("b", 2)]
    assert sum(len(x.logprobs) for x in events if x.type == "response.output_text.delta") == 6


def test_truncation_makes_room_for_a_response(model, responses):
    asked = {"model": "tiny", "input": "x" * 9999, "max_output_tokens": 48}
    assert responses.create(truncation="auto", **asked).usage.input_tokens == 2048 - 48
    asked["max_output_tokens"] = 4096
    assert responses.create(truncation="auto", **asked).usage.input_tokens == 1024


def test_custom_tools_and_namespaces_are_functions_to_the_model(model, responses, prompts):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    }
    sums = {"type": "namespace", "name": "sums", "description": "", "tools": [RESPONSES_ADD]}
    model.say(call("patch", '{"input": "a\\nb"}') + call("sums__add", '{"a": 1}'))
    asked = {"model": "tiny", "tools": [patch, sums]}
    *events, last = responses.create(input="hi", stream=True, **asked)
    custom, function = last.response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert (function.namespace, function.name, function.arguments) == ("sums", "add", '{"a": 1}')
    assert [x.delta for x in events if "custom_tool_call_input.delta" in x.type] == ["a\nb"]
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    only = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    responses.create(
        input=[result], previous_response_id=last.response.id, tool_choice=only, **asked
    )
    assert all(x in prompts[-1] for x in ("a+", '{"input": "a\\nb"}', "done"))
    assert [x.count("sums__add") for x in prompts] == [1, 1]  # as a tool, and then as a call


@pytest.mark.parametrize(
    ("allowed", "offered"),
    [
        ({"type": "function", "name": "add"}, {"add"}),
        ({"type": "function", "name": "add", "namespace": "test"}, {"test__add"}),
        ({"type": "namespace", "name": "live"}, {"live__add"}),
    ],
)
def test_an_allowed_tool_is_not_its_namesake_elsewhere(model, responses, prompts, allowed, offered):
    spaces = [{"type": "namespace", "name": x, "tools": [RESPONSES_ADD]} for x in ("test", "live")]
    only = {"type": "allowed_tools", "tools": [allowed]}
    model.say("ok")
    responses.create(model="tiny", input="hi", tools=[RESPONSES_ADD, *spaces], tool_choice=only)
    assert {x for x in ("add", "test__add", "live__add") if f'"{x}"' in prompts[-1]} == offered


def test_a_call_that_is_not_json_is_not_passed_off_as_one(model, responses, messages):
    model.say(call("add", '{"a": 1,}'))
    reply = messages.create(model="tiny", max_tokens=99, messages=HI, tools=[MESSAGES_ADD])
    assert (in_message(reply), reply.stop_reason) == (("", 'add({"a": 1,})', []), "end_turn")
    model.say(call("add", '{"a": 1}')[:-16])
    (item,) = responses.create(model="tiny", input="hi", tools=[RESPONSES_ADD]).output
    assert item.status == "incomplete"


def test_what_references_add_to_a_request_is_bounded(model, responses):
    model.say("a" * 600)
    first = responses.create(model="tiny", input="hi", top_logprobs=1)
    assert responses.input_tokens.count(input=[{"id": first.output[0].id}]).input_tokens > 600
    with pytest.raises(openai.BadRequestError, match="input: refers to over 32 MiB"):
        responses.create(model="tiny", input=[{"id": first.output[0].id}] * 60_000)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"input": "x" * 2053}, "input: 2"),
        ({}, "input: there are none"),
        ({"input": "a", "max_output_tokens": 0}, "max_output_tokens: must be"),
        ({"input": "a", "background": True}, "background: is not supported"),
        ({"input": "a", "n": 2}, "n: "),
        ({"input": "a", "tools": [{"type": "web_search"}]}, "tools[0].type: is web_search, but"),
        ({"input": "a", "tools": [ADD]}, "tools[0].function.function: is not supported"),
        ({"input": [{"id": ""}] * 65_537}, "input: List should have at most 65536"),
        ({"input": [{"type": [0]}]}, "input[0].type: must be the name of a type"),
        ({"input": "a", "logprobs": True}, "logprobs: is not supported"),
        (
            {
                "input": "a",
                "tools": [
                    {
                        "type": "namespace",
                        "name": x,
                        "tools": [{"name": f"f{i}"} for i in range(99)],
                    }
                    for x in "ab"
                ],
            },
            "tools: List should have at most 128",
        ),
        ({"input": [{"type": "computer_call"}]}, "input[0]: Input tag 'computer_call'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].message.content[0].type: is input_image, but",
        ),
        (
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "text.format: ",
        ),
    ],
)
def test_a_bad_response_is_refused_by_name_before_any_event(cluster, body, start, stream):
    status, reply = cluster.post("/v1/responses", body | {"stream": stream})
    assert (status, reply["error"]["message"][: len(start)]) == (400, start)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "more", "start"),
    [
        ("x" * 2053, {}, "prompt is too long: messages: "),
        ("a", {"max_tokens": 0}, "max_tokens: must be"),
        ("a", {"stop_sequences": [""]}, "stop_sequences: each"),
        ("a", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type: is bash"),
        ([{"type": "document"}], {}, "messages[0].content[0].type: is document, but"),
        ([{"type": "tool_use", "id": "a", "name": "b"}], {}, "messages[0]: has a tool_use"),
    ],
)
def test_a_bad_message_is_refused_by_name_before_any_event(messages, content, more, start, stream):
    asked = {"max_tokens": 9, "messages": [{"role": "user", "content": content}]} | more
    with pytest.raises(anthropic.BadRequestError) as raised:
        messages.create(model="tiny", stream=stream, **asked)
    error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
    assert (error.type, error.message[: len(start)]) == ("invalid_request_error", start)
    assert raised.value.request_id


def test_a_failure_in_mid_stream_is_an_error_event(cluster, responses, messages, monkeypatch):
    asked = {"model": "tiny", "stream": True, "extra_body": ENDLESS}
    decoder = cluster.engines[0].runner.decoder
    logits, steps = decoder.logits, []

    def failing(_, hidden):
        steps.append(1)
        return logits(hidden) * (1 if len(steps) % 9 else float("nan"))

    monkeypatch.setattr(type(decoder), "logits", failing)
    stream = messages.create(messages=HI, max_tokens=99, **asked)
    with pytest.raises(anthropic.APIStatusError, match=r"NaN.*api_error"):
        list(stream)
    stream = responses.create(input="hi", **asked)
    with pytest.raises(openai.APIError, match="NaN"):
        list(stream)
    with responses.with_streaming_response.create(input="hi", **asked) as raw:
        *_, error, failed = (x[6:] for x in raw.iter_lines() if x.startswith("data: "))
    events = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    assert "NaN" in events.validate_json(error).message
    assert events.validate_json(failed).response.error.code == "server_error"


def test_eight_streams_get_their_own_tokens_though_two_are_read_late(responses, messages):
    def start(letter):
        extra = ENDLESS | {"logit_bias": {str(ord(letter)): 100}}
        asked = {"model": "tiny", "stream": True, "extra_body": extra}
        if ord(letter) % 2:
            events = responses.create(input="hi", max_output_tokens=200, **asked)
            return (x.delta for x in events if x.type == "response.output_text.delta")
        events = messages.create(messages=HI, max_tokens=200, **asked)
        return (x.delta.text for x in events if x.type == "content_block_delta")

    started = list(map(start, "abcdefgh"))
    with ThreadPoolExecutor(6) as threads:
        quick = list(threads.map("".join, started[2:]))
    assert [*map("".join, started[:2]), *quick] == [x * 200 for x in "abcdefgh"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "key"), [("/v1/responses", "input"), ("/v1/messages", "messages")]
)
def test_a_client_that_hangs_up_is_cancelled(cluster, monkeypatch, path, key, stream):
    body = json.dumps({key: HI} | ENDLESS | {"stream": stream})
    (engine,) = cluster.engines
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: [] if engine.usage().running else step())
    connection = HTTPConnection(cluster.url.removeprefix("http://"))
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    eventually(lambda: engine.usage().running)
    connection.close()
    with Client(cluster.address) as client:
        eventually(lambda: idle(client) and not engine.busy)
