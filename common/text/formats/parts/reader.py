"""Reads a reply that comes in pieces as if it were whole.

A parser is a generator, which yields when it needs more text. Little is held back, so a reply
takes time in proportion to its length.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from string import whitespace
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

LONGEST_HEAD = 256  # of a call, up to its arguments


class Reader:
    def __init__(self) -> None:
        self._text, self._at, self._last = "", 0, False
        self._num_dropped = 0

    @property
    def num_taken(self) -> int:
        """Characters, since the start."""
        return self._num_dropped + self._at

    def feed(self, text: str, last: bool) -> None:
        self._num_dropped += self._at
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._last:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self, text: str) -> Reading[str]:
        """Takes the text if it comes next, and returns what it took."""
        while (ahead := self._text[self._at : self._at + len(text)]) != text:
            if self._last or not text.startswith(ahead):
                return ""
            yield
        self._at += len(text)
        return text

    def run_of(self, characters: str = whitespace) -> Reading[str]:
        parts = []
        while (character := (yield from self.peek())) and character in characters:
            parts.append(character)
            self._at += 1
        return "".join(parts)

    def rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            self._give(sink, len(self._text))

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
            if self._last:
                self._give(sink, len(self._text))
                return ""
            self._give(sink, max(self._at, min(unfinished_marker(self._text, x) for x in markers)))
            yield
        self._give(sink, found.start())
        self._at = found.end()
        return found[0]

    def brackets(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Takes a JSON object or array, or the rest of `depth` of them. Returns whether it was
        closed."""
        while mark := (yield from self.until(sink, *'"{}[]<')):
            if mark == "<":  # no JSON has it, so the model has gone on to a marker
                self._at -= 1
                break
            sink(mark)
            if mark == '"':
                yield from self._rest_of_string(sink)
            else:
                depth += 1 if mark in "{[" else -1
            if depth <= 0:
                return True
        return False

    def _rest_of_string(self, sink: Sink) -> Reading[None]:
        while mark := (yield from self.until(sink, '"', '\\"', "\\\\")):
            sink(mark)
            if mark == '"':
                return

    def _give(self, sink: Sink, end: int) -> None:
        text, self._at = self._text[self._at : end], end
        sink(text)


def unfinished_marker(text: str, marker: str) -> int:
    """Where the end of the text could be the start of the marker, or else the text's length."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((at for at in starts if marker.startswith(text[at:])), len(text))


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
