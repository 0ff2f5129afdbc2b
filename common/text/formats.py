"""The form that a chat model's reply takes: a block of reasoning, and calls of tools. Internal."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"


class CallFormat(NamedTuple):
    """A call is `opening`, then {"name": ..., `arguments_key`: ...}, then `closing`."""

    opening: str
    closing: str
    arguments_key: str


TAGGED_CALLS = CallFormat("<tool_call>", "</tool_call>", "arguments")  # Hermes, Qwen2.5, Qwen3
BARE_CALL = CallFormat("", "", "parameters")  # Llama 3: the whole reply is one call
MARKERS = THINK, END_THINK, TAGGED_CALLS.opening, TAGGED_CALLS.closing

Reasoning = Literal["none", "allowed", "begun"]  # "begun" if the prompt has opened the block


class ReplyForm(NamedTuple):
    reasoning: Reasoning = "none"
    tools: Sequence[tuple[str, str]] = ()  # names and JSON schemas that calls are held to, if any
    tagged: bool = True
    must_call: bool = False
    many_calls: bool = True
    prefill: str = ""  # the answer so far, which the prompt ends with; it has no reasoning in it

    @property
    def call_format(self) -> CallFormat:
        return TAGGED_CALLS if self.tagged else BARE_CALL


def unfinished_marker(text: str, marker: str) -> int:
    """Where the end of the text could be the start of the marker, or else the text's length."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))
