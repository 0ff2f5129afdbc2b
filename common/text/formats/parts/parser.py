"""What every parser of tool calls does: it keeps the content, and the calls as OpenAI's deltas."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from volery.common.text.formats.parts.reader import Reader, Reading

Json = dict[str, Any]
Schemas = Mapping[str, Json]  # of each tool's arguments, by the tool's name


class CallParser(ABC):
    """Whatever way the text is cut, the pieces join to the same content and the same calls.
    What is not a call of a known tool stays content.

    A subclass names the marker that opens a call, and reads what follows it.
    """

    opening: str

    def __init__(self, tools: Schemas, prefill: str = "") -> None:
        """`prefill` is the start of the reply, which the caller wrote. It is not in the content,
        but the calls that it begins are reported whole."""
        self.calls = self._num_closed = 0
        self._tools, self._reader = tools, Reader()
        self._reader.feed(prefill, last=False)
        self._num_prefilled = len(prefill)
        self._content: list[str] = []
        self._gap: list[str] = []  # white space, which is dropped before a call and after the last
        self._deltas: dict[int, tuple[str, list[str]]] = {}  # a new call's name, and arguments
        self._steps = self._reply()

    @property
    def whole(self) -> bool:
        """Whether the arguments of every call have been closed."""
        return self._num_closed == self.calls

    def push(self, text: str, last: bool) -> tuple[str, list[Json]]:
        """The content that can be sent now, and at most one delta for each call."""
        self._reader.feed(text, last)
        next(self._steps, None)
        deltas = [_delta(index, name, "".join(x)) for index, (name, x) in self._deltas.items()]
        content, self._content, self._deltas = "".join(self._content), [], {}
        return content, deltas

    @abstractmethod
    def _call(self) -> Reading[None]: ...

    def _reply(self) -> Reading[None]:
        yield from self._text_and_calls()
        if not self.calls:
            self._content += self._gap

    def _text_and_calls(self) -> Reading[None]:
        while (yield from self._reader.until(self._say, self.opening)):
            yield from self._call()

    def _head(self, pattern: re.Pattern[str]) -> Reading[bool]:
        """Begins a call if the pattern comes next, and its first group names a tool."""
        if (head := (yield from self._reader.match(pattern))) and head[1] in self._tools:
            self._begin(head[1])
            return True
        self._say(self.opening + (head[0] if head else ""))
        return False

    def _closing(self, marker: str) -> Reading[None]:
        """Takes the marker, unless the model has left it out."""
        self._say((yield from self._reader.run_of()))
        if (yield from self._reader.skip(marker)):
            self._gap = []

    def _say(self, text: str) -> None:
        """`text` is what the reader took last."""
        text = text[max(self._num_prefilled - (self._reader.num_taken - len(text)), 0) :]
        if words := text.rstrip():
            self._content += *self._gap, words
            self._gap = []
        self._gap.append(text[len(words) :])

    def _begin(self, name: str) -> None:
        self._deltas[self.calls] = name, []
        self.calls, self._name, self._gap = self.calls + 1, name, []

    def _add(self, arguments: str) -> None:
        if arguments:
            self._deltas.setdefault(self.calls - 1, ("", []))[1].append(arguments)

    def _add_to_string(self, text: str) -> None:
        self._add(as_json(text)[1:-1])

    def _end(self, closed: bool = True) -> None:
        self._num_closed += closed


def as_json(value: object) -> str:
    """Half of a surrogate pair stays an escape, as it has no UTF-8."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _delta(index: int, name: str, arguments: str) -> Json:
    """As OpenAI streams a call. Only the first has a name."""
    if not name:
        return {"index": index, "function": {"arguments": arguments}}
    call = {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
    return call | {"function": {"name": name, "arguments": arguments}}
