"""How chat models set off their reasoning and their calls of tools: one file for each format."""

from volery.common.text.formats.gemma import GEMMA_CALLS, GEMMA_THOUGHT
from volery.common.text.formats.granite import GRANITE
from volery.common.text.formats.harmony import HARMONY_CALLS, HARMONY_CHANNELS
from volery.common.text.formats.hermes import HERMES
from volery.common.text.formats.llama import LLAMA
from volery.common.text.formats.mistral import MISTRAL, MISTRAL_LIST, MISTRAL_THINK
from volery.common.text.formats.parts.base import CallFormat, ReasoningFormat, Splitter
from volery.common.text.formats.phi import PHI
from volery.common.text.formats.qwen_xml import QWEN_XML
from volery.common.text.formats.think import THINK
from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.api.request import ReplyForm

# The guess is the first that recognises the template, so the more particular ones come first.
CALL_FORMATS: dict[str, CallFormat] = {
    x.name: x
    for x in (
        HARMONY_CALLS,
        GEMMA_CALLS,
        QWEN_XML,
        MISTRAL,
        MISTRAL_LIST,
        PHI,
        GRANITE,
        HERMES,
        LLAMA,
    )
}
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    x.name: x for x in (HARMONY_CHANNELS, GEMMA_THOUGHT, MISTRAL_THINK, THINK)
}

_ALL = *CALL_FORMATS.values(), *REASONING_FORMATS.values()
MARKERS = frozenset(marker for x in _ALL for marker in x.markers)
INNER_MARKERS = MARKERS - {x.turn_opening for x in _ALL}  # those that open no turn
# Clients and templates read these as text, so they stay in any reply and in the history of one.
TEXT_MARKERS = *THINK.markers, *HERMES.markers


def choose_formats(
    template: str, tool_format: str = "auto", reasoning: str = "auto"
) -> tuple[CallFormat | None, ReasoningFormat | None]:
    """Each setting is a format's name, "none", or "auto" to go by the template's source."""
    thoughts, calls = REASONING_FORMATS.get(reasoning), CALL_FORMATS.get(tool_format)
    if reasoning == "auto":
        guess = next((x for x in REASONING_FORMATS.values() if x.recognises(template)), None)
        thoughts = (calls and calls.channels) or guess
    channels = thoughts if thoughts and thoughts.turn_opening else None
    if tool_format == "auto" and "tools" in template:
        calls = next((x for x in CALL_FORMATS.values() if x.recognises(template)), None)
        return (calls if calls and calls.channels is channels else None), thoughts
    if calls and calls.channels is not channels:
        other = thoughts.name if thoughts else "none"
        raise SetupError(f"tool_format {calls.name} cannot be combined with reasoning {other}")
    return calls, thoughts


def formats_of(form: ReplyForm) -> tuple[CallFormat, ReasoningFormat]:
    try:
        return CALL_FORMATS[form.tool_format], REASONING_FORMATS[form.reasoning_format]
    except (KeyError, TypeError):
        raise InvalidRequest("form", "names a format that is not known") from None


def reply_markers(form: ReplyForm) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The markers by which a chat's reply is parsed, and those that end it."""
    calls, thoughts = formats_of(form)
    reasoning = () if form.reasoning == "none" else thoughts.markers
    return TEXT_MARKERS + calls.markers + reasoning, calls.stops + thoughts.stops


def splitter_for(form: ReplyForm) -> Splitter | None:
    return None if form.reasoning == "none" else formats_of(form)[1].splitter(form)
