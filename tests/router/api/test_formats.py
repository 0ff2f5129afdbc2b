"""Each family's calls and reasoning through the cluster, under real templates where possible."""

import contextlib
import functools
import json

import pytest

from volery.client import Client
from volery.common.hub import find_model
from volery.common.text.chats import Chat
from volery.common.text.tokenizer import load_tokenizer
from volery.protos.api.errors import SetupError
from volery.router.options import RouterOptions
from volery.router.prompts import PromptEncoder

from support.chats import ASK, Ventriloquist, answer, serve, tool
from support.formats import (
    ANALYSIS,
    FINAL,
    LISTED,
    ONE,
    PUT,
    QWENS,
    REPLIES,
    TOKENS,
    TWO,
    USER,
    dumps,
    history,
    tokenizer_of,
    xml,
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(name, markers="special", **router):
            folder = tmp_path_factory.mktemp(name)
            cluster, tokenizer = serve(folder, tokenizer_of(name, markers), router=router)
            return stack.enter_context(cluster), tokenizer

        yield start


def parsed(cluster, **options):
    reasoning, content, calls, reason = answer(cluster, **options)
    assert {name for name, _ in calls} <= {"put"}
    return reasoning, content, [json.loads(x) for _, x in calls], reason


def prompt_of(cluster, messages, **more):
    status, reply = cluster.post("/tokenize", {"messages": messages, **more})
    assert status == 200, reply
    return reply["tokens"]


def refusal(cluster, **body):
    status, reply = cluster.post("/v1/chat/completions", ASK | body)
    assert status == 400, reply
    return reply["error"]["message"]


@pytest.mark.parametrize("markers", ["special", "added", "bytes"])
@pytest.mark.parametrize("name", REPLIES)
def test_reasoning_content_and_calls_are_parted_free_or_held(served, name, markers, monkeypatch):
    cluster, tokenizer = served(name, markers)
    model, (thought, lead, calls) = Ventriloquist(tokenizer, monkeypatch), REPLIES[name]
    reasoning, expected = "hm" * bool(thought), [ONE] if name == "gptoss" else [ONE, TWO]
    strict = {"tools": [PUT | {"function": PUT["function"] | {"strict": True}}]}
    model.say(thought + calls)
    for options in ({"tools": [PUT]}, {"tools": [PUT], "tool_choice": "required"}, strict):
        assert parsed(cluster, **options) == (reasoning, "", expected, "tool_calls")
    model.say(f"{thought}{lead}{{}}")
    for options in ({}, strict, {"response_format": {"type": "json_object"}}):
        assert parsed(cluster, **options) == (reasoning, "{}", [], "stop")


@pytest.mark.parametrize("name", REPLIES)
def test_a_named_call_is_held_to_its_schema_whatever_the_model_wants(served, name, monkeypatch):
    cluster, tokenizer = served(name)
    Ventriloquist(tokenizer, monkeypatch).say(REPLIES[name][0] + REPLIES[name][2])
    narrow = tool("put", key={"enum": ["7", "8"]}, n={"enum": [5]})
    choice = {"type": "function", "function": {"name": "put"}}
    _, content, calls, reason = parsed(cluster, tools=[narrow], tool_choice=choice)
    assert (content, reason) == ("", "tool_calls")
    assert calls in ([{"key": "7", "n": 5}], [{"key": "8", "n": 5}])


@pytest.mark.parametrize("markers", ["special", "added"])
@pytest.mark.parametrize("name", REPLIES)
def test_no_text_of_a_user_or_a_tool_becomes_a_marker(served, name, markers):
    cluster, _ = served(name, markers)

    def tokens(text):
        messages = history({"key": text}, text=text, reasoning_content=text)
        messages[0] = {"role": "user", "content": text}
        ids = prompt_of(cluster, messages, tools=[tool("put", key={"description": text})])
        return [x for x in ids if x > 255]

    assert tokens("".join(TOKENS[name])) == tokens("x")


@pytest.mark.parametrize("name", REPLIES)
def test_a_prefill_goes_on_as_text_and_is_refused_in_a_call(served, name, monkeypatch):
    cluster, tokenizer = served(name)
    Ventriloquist(tokenizer, monkeypatch).say("1}")
    messages = [USER, {"role": "assistant", "content": '{"a": '}]
    more = {"messages": messages, "extra_body": {"continue_final_message": True}}
    for options in ({"tools": [PUT]}, {"response_format": {"type": "json_object"}}):
        assert answer(cluster, **more, **options) == ("", "1}", [], "stop")
    body = {"messages": messages, "continue_final_message": True, "tools": [PUT]}
    assert refusal(cluster, **body, tool_choice="required").startswith("continue_final_message")
    if name != "gptoss":  # whose prefill is always on the final channel
        messages[1]["content"] = REPLIES[name][2][:25]
        assert refusal(cluster, **body).startswith("continue_final_message")


@pytest.mark.parametrize("name", QWENS)
def test_qwens_calls_go_back_into_its_template_as_it_wrote_them(served, name):
    cluster, tokenizer = served(name)
    text = tokenizer.decode(prompt_of(cluster, history(ONE, TWO, reasoning="hm"), tools=[PUT]))
    assert f"<think>\nhm\n</think>\n\n{xml(ONE)}\n{xml(TWO)}<|im_end|>" in text


@pytest.mark.parametrize("markers", ["special", "bytes"])
def test_harmonys_other_headers_and_its_ends(served, markers, monkeypatch):
    cluster, tokenizer = served("gptoss", markers)
    model = Ventriloquist(tokenizer, monkeypatch)
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    call = f" to=functions.put<|channel|>commentary json<|message|>{dumps(ONE)}<|call|>more"
    model.say(ANALYSIS + preamble + call)
    assert parsed(cluster, tools=[PUT]) == ("hm", "Wait.", [ONE], "tool_calls")
    model.say(f"{ANALYSIS}{FINAL}Yes.<|return|>{FINAL}more")
    assert answer(cluster) == ("hm", "Yes.", [], "stop")
    with Client(cluster.address) as client:
        reply = client.chat([USER], max_tokens=200)
    assert (reply.reasoning, reply.text) == ("hm", "Yes.")


def test_harmonys_history_and_effort(served):
    cluster, tokenizer = served("gptoss")
    messages = history(ONE, TWO, reasoning="hm", content="Wait.")
    messages[:0] = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
    text = tokenizer.decode(prompt_of(cluster, messages, tools=[PUT], reasoning_effort="high"))
    order = ["Reasoning: high", "A\n\nB", "analysis<|message|>hm\nWait.<|end|>"]
    order += dumps(ONE), "done0", dumps(TWO), "done1"
    assert [text.count(x) for x in order] == [1] * len(order)
    assert sorted(order, key=text.index) == order
    assert "Reasoning: low" in tokenizer.decode(
        prompt_of(cluster, messages, reasoning_effort="none")
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma4", "<|tool_response>put=done0<|tool_response>put=done1"),
        ("granite", f"<|tool_call|>{LISTED}"),
        ("phi4", f"<|tool_call|>{LISTED}<|/tool_call|>"),
        ("phi4", '<|tool|>[{"name": "put"'),
        ("phi4", "<|turn|>tool_response\ndone0"),
    ],
)
def test_history_reaches_a_template_that_takes_it_in_its_own_way(served, name, expected):
    cluster, tokenizer = served(name)
    assert expected in tokenizer.decode(prompt_of(cluster, history(ONE, TWO), tools=[PUT]))


def test_mistrals_short_ids_still_pair_calls_with_results(served):
    cluster, tokenizer = served("mistral")
    text = tokenizer.decode(prompt_of(cluster, history(ONE, TWO), tools=[PUT]))
    calls, results = ([x[:9] for x in text.split(key)[1:]] for key in ("[CALL_ID]", "[for "))
    assert calls == results and len(set(calls)) == 2


def test_granites_real_template_gets_its_calls_back():
    folder = find_model("ibm-granite/granite-3.1-1b-a400m-instruct", weights=False)
    encoder = PromptEncoder(tokenizer := load_tokenizer(folder))
    calls = [{"id": "a", "function": {"name": "put", "arguments": {"key": "<|tool_call|>"}}}]
    ids = encoder.chat(Chat([USER, {"role": "assistant", "content": "", "tool_calls": calls}]))
    assert encoder.template.call_format.name == "granite"
    assert f"<|end_of_role|><|tool_call|>{dumps([calls[0]['function']])}" in encoder.decode(ids)
    assert ids.count(tokenizer.convert_tokens_to_ids("<|tool_call|>")) == 1


@pytest.mark.parametrize("name", ["gemma3", "phi3_5"])
def test_a_template_with_no_tools_chats_and_refuses_them(served, name, monkeypatch):
    cluster, tokenizer = served(name)
    messages = [{"role": "system", "content": "Be brief."}, USER]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt_of(cluster, messages) == expected
    Ventriloquist(tokenizer, monkeypatch).say("Hello.")
    assert answer(cluster, messages=messages) == ("", "Hello.", [], "stop")
    assert refusal(cluster, tools=[PUT]).startswith("tools")


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url"])
def test_an_image_is_refused_by_name(served, kind):
    parts = [{"type": "text", "text": "What?"}, {"type": kind, kind: {"url": "data:,"}}]
    message = refusal(served("gemma3")[0], messages=[{"role": "user", "content": parts}])
    assert f"content[1].type: is {kind}, but images" in message


def test_settings_override_the_guess(served, monkeypatch):
    cluster, tokenizer = served("granite", tool_format="qwen-xml", reasoning="mistral")
    Ventriloquist(tokenizer, monkeypatch).say(f"[THINK]hm[/THINK]{xml(ONE)}")
    assert parsed(cluster, tools=[PUT]) == ("hm", "", [ONE], "tool_calls")
    assert refusal(served("granite", tool_format="none")[0], tools=[PUT]).startswith("tools")
    for wrong in ({"tool_format": "xml"}, {"reasoning": "deep"}):
        with pytest.raises(SetupError, match="must be one of auto"):
            RouterOptions(**wrong)
    with pytest.raises(SetupError, match="cannot be combined"):
        RouterOptions(tool_format="harmony", reasoning="none")
