"""Tiny models whose templates have tools and reasoning, and a way to make them say anything."""

from tokenizers import AddedToken

from volery.workers.engine.sampler import Sampler

from support.models import EOS, byte_tokenizer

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
        self._tokenizer, self._script, said, sample = tokenizer, [], {}, Sampler.sample

        def favouring(sampler, logits, states):
            for row, state in zip(logits, states, strict=True):
                said[state] = position = said.get(state, -1) + 1
                row[self._script[position] if position < len(self._script) else EOS] += 1000
            return sample(sampler, logits, states)

        monkeypatch.setattr(Sampler, "sample", favouring)

    def say(self, text):
        self._script = self._tokenizer.encode(text, add_special_tokens=False)
