"""Reads a reply that comes in pieces as if it were whole.

A parser is a generator, which yields when it needs more text. Little is held back, so a reply
takes time in proportion to its length.
"""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from volery.common.text.formats.base import Json, Schemas

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

LONGEST_HEAD = 256  # of a call, up to its arguments


class Reader:
    def __init__(self) -> None:
        self._text, self._at, self._last = "", 0, False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._last:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> Reading[None]:
        if (yield from self.peek()) == character:
            self._at += 1

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Takes a short text if it comes next. More text must not change what the pattern takes."""
        while not (found := pattern.match(self._text, self._at, self._at + LONGEST_HEAD)):
            if self._last or len(self._text) >= self._at + LONGEST_HEAD:
                return None
            yield
        self._at = found.end()
        return found

    def until(self, sink: Sink, *markers: str) -> Reading[str]:
        """Takes the first of the markers, or nothing at the end. The sink gets what is before."""
        while not (found := _any_of(markers).search(self._text, self._at)):
            rest = self._text[self._at :]
            safe = len(rest) if self._last else min(unfinished_marker(rest, x) for x in markers)
            sink(rest[:safe])
            self._at += safe
            if self._last:
                return ""
            yield
        sink(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    def brackets(self, sink: Sink) -> Reading[bool]:
        """Takes a JSON object or array, and returns whether it was closed."""
        depth = 0
        while mark := (yield from self.until(sink, *'"{}[]<')):
            if mark == "<":  # no JSON has it, so the model has gone on to a marker
                self._at -= 1
                break
            sink(mark)
            while mark[0] in '"\\' and (mark := (yield from self.until(sink, '"', '\\"', "\\\\"))):
                sink(mark)
                if mark == '"':
                    break
            if (depth := depth + (mark in ("{", "[")) - (mark in ("}", "]"))) <= 0:
                return True
        return False


class CallReader(ABC):
    """A CallParser for calls that each follow a marker. A subclass reads what follows it."""

    def __init__(self, opening: str, tools: Schemas) -> None:
        self.calls = self._num_closed = 0
        self._opening, self._tools, self._reader = opening, tools, Reader()
        self._content: list[str] = []
        self._gap: list[str] = []  # white space, which is dropped before a call and after the last
        self._deltas: dict[int, tuple[str, list[str]]] = {}  # a new call's name, and arguments
        self._steps = self._reply()

    @property
    def whole(self) -> bool:
        return self._num_closed == self.calls

    def push(self, text: str, last: bool) -> tuple[str, list[Json]]:
        self._reader.feed(text, last)
        next(self._steps, None)
        deltas = [delta(index, name, "".join(x)) for index, (name, x) in self._deltas.items()]
        content, self._content, self._deltas = "".join(self._content), [], {}
        return content, deltas

    @abstractmethod
    def _call(self) -> Reading[None]: ...

    def _reply(self) -> Reading[None]:
        while (yield from self._reader.until(self._say, self._opening)):
            yield from self._call()
        if not self.calls:
            self._content += self._gap

    def _head(self, pattern: re.Pattern[str]) -> Reading[bool]:
        """Begins a call if the pattern comes next, and its first group names a tool."""
        if (head := (yield from self._reader.match(pattern))) and head[1] in self._tools:
            self._begin(head[1])
            return True
        self._say(self._opening + (head[0] if head else ""))
        return False

    def _say(self, text: str) -> None:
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


def delta(index: int, name: str, arguments: str) -> Json:
    """As OpenAI streams a call. Only the first has a name."""
    if not name:
        return {"index": index, "function": {"arguments": arguments}}
    call = {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
    return call | {"function": {"name": name, "arguments": arguments}}


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def unfinished_marker(text: str, marker: str) -> int:
    """Where the end of the text could be the start of the marker, or else the text's length."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
