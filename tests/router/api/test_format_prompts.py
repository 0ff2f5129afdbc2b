"""What each family's template makes of a conversation, with no cluster."""

import re

import pytest

from volery.common.text.chats import Chat
from volery.common.text.formats import choose_formats
from volery.common.text.vocabulary import Vocabulary
from volery.router.api.http.generation.conversation import chat_of
from volery.router.api.http.generation.messages import Conversation
from volery.router.prompts import PromptEncoder

from support.chats import tool
from support.formats import ONE, REPLIES, TWO, USER, history, tokenizer_of, xml
from support.pipelines import data_file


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


@pytest.mark.parametrize("name", REPLIES)
def test_instructions_in_mid_conversation_are_kept_where_they_stand(name):
    turns = [("user", "one"), ("assistant", "two"), ("user", "three"), ("developer", "four")]
    text, _ = rendered(name, [{"role": role, "content": f"({x})"} for role, x in turns])
    assert re.findall(r"\((one|two|three|four)\)", text) == [x for _, x in turns]
