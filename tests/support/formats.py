"""Each family's template and markers, and replies as its models write them."""

import json

from tokenizers import AddedToken

from support.chats import MARKERS, tool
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
