"""Tiny models whose templates have tools and reasoning, and a way to make them say anything."""

from itertools import cycle

from tokenizers import AddedToken

from volery.workers.engine.sampling.sampler import Sampler

from support.models import EOS, byte_tokenizer, random_model, save
from support.servers import LocalCluster

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 400}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

TAGGED = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}\n"
    "Call with <tool_call></tool_call>.{{ eos_token }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
    "{% if enable_thinking is false %}<think></think>\n{% elif begin %}<think>\n{% endif %}"
    "{% endif %}"
)
BARE = (
    '{{ bos_token }}{% if tools %}{{ tools | tojson }} Give "name" and "parameters".{% endif %}'
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% endfor %}<|turn|>assistant\n"
)


def chat_tokenizer(template, markers=None):
    """`markers` makes them tokens: "added" or "special". With none they are spelt in bytes."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    if markers:
        special = markers == "special"
        tokenizer.add_tokens([AddedToken(x, special=special) for x in MARKERS], special)
    return tokenizer


class Ventriloquist:
    """Makes the model favour a text and then end. A grammar still has the last word."""

    def __init__(self, tokenizer, monkeypatch):
        self._tokenizer, self._scripts, unsaid, sample = tokenizer, iter(()), {}, Sampler.sample

        def favouring(sampler, logits, states):
            for row, state in zip(logits, states, strict=True):
                if state not in unsaid:
                    unsaid[state] = iter(next(self._scripts, ()))
                row[next(unsaid[state], EOS)] += 1000
            return sample(sampler, logits, states)

        monkeypatch.setattr(Sampler, "sample", favouring)

    def say(self, text, tokenizer=None):
        self.say_in_turn([text], tokenizer)

    def say_in_turn(self, texts, tokenizer=None):
        """One to each new choice, and then from the start again."""
        encode = (tokenizer or self._tokenizer).encode
        self._scripts = cycle([encode(text, add_special_tokens=False) for text in texts])


def tool(name, **properties):
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def serve(folder, tokenizer, **settings):
    save(random_model(model_type="llama", max_position_embeddings=2048), folder)
    tokenizer.save_pretrained(folder)
    return LocalCluster(folder, kv_tokens=8192, **settings), tokenizer


def answer(cluster, **options):
    """Reasoning, content, calls and finish reason, which must be the same when streamed."""
    chat, options = cluster.openai().chat.completions, ASK | {"seed": 0} | options
    with chat.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    found = []
    for choice in (chat.create(**options).choices[0], streamed.choices[0]):
        message = choice.message
        calls = [(x.function.name, x.function.arguments) for x in message.tool_calls or ()]
        reasoning = getattr(message, "reasoning", "")
        found.append((reasoning, message.content or "", calls, choice.finish_reason))
    assert found[0] == found[1]
    return found[0]
