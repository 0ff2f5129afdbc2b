"""Turns a choice's bytes into text that is safe to send: no half characters, no stop strings."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Whatever way the bytes are cut, the pieces join to the same text."""

    def __init__(self, prompt_tail: bytes, stops: Sequence[str]) -> None:
        """`prompt_tail` is the prompt's last few bytes, which may end inside a character."""
        self.stopped_at = ""  # a stop string
        self._stops = stops
        self._openers = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self._held = ""  # may turn out to be the start of a stop string
        self._utf8 = _Utf8Decoder(errors="replace")
        self._utf8.decode(prompt_tail)
        self._prompt_unfinished = bool(self._utf8.getstate()[0])

    def push(self, piece: bytes, last: bool = False, may_stop: bool = True) -> str:
        """The text that can be sent now. `last` lets go of everything that was held back.

        Unless it `may_stop`, a stop string that this piece completes is ordinary text.
        """
        if self._prompt_unfinished and (piece or last):
            # The output may finish the prompt's character. If it does not, those bytes are the
            # prompt's own fault, and leave no mark in the output.
            self._prompt_unfinished = False
            if not piece or piece[0] & 0xC0 != 0x80:
                self._utf8.reset()
        text = self._held + self._utf8.decode(piece, last)
        if not self._stops:
            return text

        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if matches and may_stop:
            _, at, self.stopped_at = min(matches)  # the first to be complete
            return text[:at]
        safe = len(text) if last else self._start_of_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _start_of_possible_stop(self, text: str) -> int:
        for at in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[at] in self._openers:
                rest = text[at:]
                if any(stop.startswith(rest) for stop in self._stops):
                    return at
        return len(text)
