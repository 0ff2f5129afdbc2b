"""The markers with which chat models set off their reasoning and their calls of tools."""

from typing import NamedTuple

from volery.protos.api.request import ReplyForm

THINK, END_THINK = "<think>", "</think>"


class CallFormat(NamedTuple):
    """A call is `opening`, then {"name": ..., `arguments_key`: ...}, then `closing`."""

    opening: str
    closing: str
    arguments_key: str


TAGGED_CALLS = CallFormat("<tool_call>", "</tool_call>", "arguments")  # Hermes, Qwen2.5, Qwen3
BARE_CALL = CallFormat("", "", "parameters")  # Llama 3: the whole reply is one call
MARKERS = THINK, END_THINK, TAGGED_CALLS.opening, TAGGED_CALLS.closing


def call_format_of(form: ReplyForm) -> CallFormat:
    return TAGGED_CALLS if form.tagged else BARE_CALL


def unfinished_marker(text: str, marker: str) -> int:
    """Where the end of the text could be the start of the marker, or else the text's length."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))
