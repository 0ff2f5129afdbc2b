"""What a format of tool calls, and one of reasoning, must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from volery.common.text.formats.parts.parser import CallParser, Json
from volery.common.text.formats.parts.rules import Rules
from volery.protos.api.request import Reasoning, ReplyForm

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


class Splitter(Protocol):
    """Whatever way the text is cut, the parts join to the same two texts."""

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that can be sent now."""


class Format(ABC):
    name: str
    markers: tuple[str, ...] = ()  # each may be a special token, an added one, or plain text
    stops: tuple[str, ...] = ()  # markers that end a reply
    turn_opening = ""  # the marker that opens a turn, if a reply is several turns

    @abstractmethod
    def recognises(self, template: str) -> bool:
        """Whether a chat template with this source writes the format."""


class ReasoningFormat(Format):
    in_content = True  # whether an earlier reply's content may hold its markers
    efforts: tuple[str, ...] = EFFORTS

    @abstractmethod
    def progress(self, prefill: str, prompt_tail: str) -> tuple[Reasoning, str]:
        """How far the reasoning has come where the prompt ends, and the answer so far."""

    @abstractmethod
    def splitter(self, form: ReplyForm) -> Splitter: ...

    def guard(self, form: ReplyForm) -> str:
        """Appended to a terminal of free text, to keep it apart from reasoning."""
        return ""

    @abstractmethod
    def grammar(self, rules: Rules, form: ReplyForm, answer: str, calls: str) -> str:
        """A whole reply. One of `answer` and `calls` may be empty."""


class CallFormat(Format):
    parser: type[CallParser]
    channels: ReasoningFormat | None = None  # the reasoning format whose turns its calls are
    takes_prefill = False  # whether a caller may write the start of a call
    reads_refs = True  # whether its templates show the model a schema's `$ref` and `anyOf`

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """The messages as its templates take them. They are copies, and may be changed."""
        return messages

    @abstractmethod
    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        """A reply's calls. With a `guard` (see ReasoningFormat), the reply may be text too."""
