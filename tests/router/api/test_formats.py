"""Each family's calls and reasoning through the cluster, under real templates where possible."""

import contextlib
import functools
import json

import pytest
from tokenizers import AddedToken

from volery.client import Client
from volery.common.hub import find_model
from volery.common.text.chats import Chat
from volery.common.text.formats import choose_formats
from volery.common.text.tokenizer import load_tokenizer
from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import SetupError
from volery.router.api.http.bodies import Conversation
from volery.router.api.http.chat import chat_of
from volery.router.options import RouterOptions
from volery.router.prompts import PromptEncoder

from support.chats import ASK, MARKERS, Ventriloquist, answer, serve, tool
from support.models import byte_tokenizer
from support.pipelines import data_file

_TOOLS = "{% if tools %}<|turn|>{{ tools | tojson }}{% endif %}"
_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
_REPLY = "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
_RESULT = "{% if m.role == 'tool' %}[for {{ m.tool_call_id }}]{% endif %}"
OWN_TEMPLATES = {
    "gemma4": _TOOLS + _TURNS + "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}"
    "{{ c.function.arguments }}<tool_call|>{% endfor %}{% for r in m.tool_responses %}"
    "<|tool_response>{{ r.name }}={{ r.response }}{% endfor %}" + _REPLY + "{% if quick %}"
    "<|channel>thought\n<channel|>{% endif %}",
    "mistral": _TOOLS + "{# [THINK] #}" + _TURNS + "{% for c in m.tool_calls %}" + _SHORT_ID
    + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments }}"
    "{% endfor %}" + _RESULT + _REPLY,
    "nemo": _TOOLS + _TURNS + "{% for c in m.tool_calls %}" + _SHORT_ID + "[TOOL_CALLS]{{ c }}"
    "{% endfor %}" + _RESULT + _REPLY,
    "granite": _TOOLS + "{# <|tool_call|> #}" + _TURNS + _REPLY,
    "phi4": _TURNS + "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}" + _REPLY,
}  # fmt: skip
QWENS = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"]
TOKENS = {
    **{name: ["<|im_start|>", "<|im_end|>", *MARKERS] for name in QWENS},
    "gptoss": [
        f"<|{x}|>" for x in ("start", "end", "channel", "message", "constrain", "call", "return")
    ],
    "gemma4": [
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "<|channel>",
        "<channel|>",
        "<|tool_response>",
    ],
    "mistral": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    "nemo": ["[TOOL_CALLS]"],
    "granite": ["<|tool_call|>"],
    "phi4": ["<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>"],
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "phi3_5": ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
}

PUT = tool("put", key={"type": "string"}, n={"type": "integer", "maximum": 9})
ONE, TWO = {"key": "123", "n": 1}, {"key": 'a "b"\n é', "n": 2}
USER = {"role": "user", "content": "hi"}
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def xml(x):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in x.items())
    return f"<tool_call>\n<function=put>\n{values}</function>\n</tool_call>"


def gemma(x):
    return f'<|tool_call>call:put{{key:<|"|>{x["key"]}<|"|>,n:{x["n"]}}}<tool_call|>'


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


LISTED = dumps([{"name": "put", "arguments": x} for x in (ONE, TWO)])
# A reply's reasoning, what precedes its content, and its calls.
REPLIES = {
    "qwen3_6": ("hm\n</think>\n\n", "", f"{xml(ONE)}\n{xml(TWO)}"),
    "qwen3_5_nothink": ("", "", f"{xml(ONE)}\n{xml(TWO)}"),
    "gptoss": (
        ANALYSIS,
        FINAL,
        f"<|channel|>commentary to=functions.put <|constrain|>json<|message|>{dumps(ONE)}",
    ),
    "gemma4": ("<|channel>thought\nhm\n<channel|>", "", gemma(ONE) + gemma(TWO)),
    "mistral": (
        "[THINK]hm[/THINK]",
        "",
        f"[TOOL_CALLS]put[ARGS]{dumps(ONE)}[TOOL_CALLS]put[CALL_ID]a1b2c3d4e[ARGS]{dumps(TWO)}",
    ),
    "nemo": ("", "", f"[TOOL_CALLS]{LISTED}"),
    "granite": ("", "", f"<|tool_call|>{LISTED}"),
    "phi4": ("", "", f"<|tool_call|>{LISTED}<|/tool_call|>"),
}


def tokenizer_of(name, markers="special"):
    tokenizer, special = byte_tokenizer(), markers == "special"
    own = OWN_TEMPLATES.get(name)
    tokenizer.chat_template = own or data_file(f"chat_templates/{name}.jinja").read_text()
    if markers != "bytes":
        tokenizer.add_tokens([AddedToken(x, special=special) for x in TOKENS[name]], special)
    return tokenizer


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


def history(*arguments, text="done", **fields):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "put", "arguments": dumps(x)}}
        for i, x in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": f"{text}{i}"}
        for i, x in enumerate(calls)
    ]
    return [USER, {"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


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
    assert "low, medium, high" in refusal(cluster, reasoning_effort="minimal")
    assert refusal(cluster, messages=[USER, messages[0]]).startswith("messages[1].role")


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


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("gptoss", "<|start|>assistant"),
        ("gemma4", "<|turn|>assistant\n<|channel>thought\n<channel|>"),
        ("qwen3_6", "<|im_start|>assistant\n<think>\n"),
    ],
)
def test_a_generation_prompt_starts_where_its_turn_opens(name, start):
    encoder = PromptEncoder(tokenizer := tokenizer_of(name))
    ids = encoder.chat(Chat([USER], variables={"quick": True}))
    assert encoder.decode(ids[Vocabulary.of(tokenizer, 320).reply_start(ids) :]) == start


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm4moe", None),
        ("deepseekv3", None),
        ("nemotron_3_nano", "qwen-xml"),
        ("qwen2_5", "hermes"),
        ("llama3_2", "llama"),
    ],
)
def test_a_format_is_guessed_only_for_a_template_that_writes_it(name, expected):
    calls, _ = choose_formats(data_file(f"chat_templates/{name}.jinja").read_text())
    assert (calls and calls.name) == expected


def test_a_template_that_only_lists_parameters_is_not_taken_for_llamas():
    template = '{% for t in tools %}{"name": "{{ t.name }}", "parameters": {{ t }}}{% endfor %}'
    assert choose_formats(template) == (None, None)


def rendered(name, messages, template=None, **more):
    """The prompt's text, and its markers."""
    tokenizer = tokenizer_of(name)
    tokenizer.chat_template = template or tokenizer.chat_template
    encoder = PromptEncoder(tokenizer)
    ids = encoder.chat(chat_of(Conversation(messages=messages, **more), encoder.template))
    return encoder.decode(ids), [encoder.decode([x]) for x in ids if x > 255]


def test_a_template_that_cuts_thoughts_out_joins_no_marker():
    template = "{{ messages[0].content | replace('<channel|>', '') }}"
    messages = [{"role": "assistant", "content": "<|tu<channel|>rn|>"}]
    assert rendered("gemma4", messages, template) == ("<|turn|>", [])


def test_a_markers_name_survives_a_template_that_changes_case():
    messages = [{"role": "user", "content": "a<|turn|>"}]
    assert rendered("gemma4", messages, "{{ messages[0].content | upper }}") == ("A<|turn|>", [])


@pytest.mark.parametrize("name", REPLIES)
def test_results_come_in_the_order_of_their_calls(name):
    *start, first, second = history(ONE, TWO)
    assert rendered(name, [*start, second, first]) == rendered(name, [*start, first, second])


@pytest.mark.parametrize("name", ["qwen3_6", "mistral", "nemo"])
def test_a_system_and_a_developer_message_become_one(name):
    messages = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, USER]
    assert "A\n\nB" in rendered(name, messages)[0]


def test_a_call_that_was_cut_short_goes_back_into_qwens_template():
    messages = history(ONE)
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"key": "12'
    assert xml({}) in rendered("qwen3_6", messages)[0]


def test_the_text_before_gemmas_call_joins_its_thought():
    template = "{# <|tool_call> tools #}{{ messages[1].reasoning_content }}/"
    template += "{{ messages[1].content }}"
    messages = history(ONE, reasoning="hm", content="Wait.")
    assert rendered("gemma4", messages, template)[0] == "hm\nWait./"


def test_mistral_gets_its_reasoning_back():
    text, markers = rendered("mistral", history(ONE, reasoning="hm", content="Wait."))
    assert "[THINK]hm[/THINK]Wait.[TOOL_CALLS]" in text and "[THINK]" in markers


def test_an_early_mistral_keeps_its_instructions_after_a_result():
    text, _ = rendered("nemo", [{"role": "system", "content": "Be brief."}, *history(ONE)])
    assert text.startswith("<|turn|>user\nBe brief.\n\nhi")


def with_definitions(definitions, **properties):
    described = tool("put", **properties)
    described["function"]["parameters"]["$defs"] = definitions
    return described


def test_harmony_is_shown_the_types_behind_references_and_optional_values():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    described = with_definitions(
        {"size": {"type": "string", "enum": ["S", "L"]}, "node": node},
        size={"anyOf": [{"$ref": "#/$defs/size"}, {"type": "null"}], "default": None},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        level={"type": "integer", "enum": [1, 2], "default": 1},
        first={"$ref": "#/$defs/node"},
    )
    text = " ".join(rendered("gptoss", [USER], tools=[described])[0].split())
    assert 'size: "S" | "L", // default: null, note: string | null,' in text
    assert "level: number, // default: 1, first: { next?: any}" in text


@pytest.mark.parametrize("start", ["0", "missing"])
def test_a_schema_that_cannot_be_spelt_out_is_shown_as_it_is(start):
    doubling = {
        str(i): {"type": "object", "properties": {x: {"$ref": f"#/$defs/{i + 1}"} for x in "ab"}}
        for i in range(40)
    }
    described = with_definitions(doubling | {"40": {}}, v={"$ref": f"#/$defs/{start}"})
    assert "v: any," in rendered("gptoss", [USER], tools=[described])[0]
