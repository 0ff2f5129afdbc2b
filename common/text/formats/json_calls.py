"""Finds calls that are each one JSON object, between two markers or with none, as they stream."""

import json
import re
from collections.abc import Collection
from typing import Any

from volery.common.text.formats.reader import LONGEST_HEAD, delta, unfinished_marker

_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BETWEEN_BARE_CALLS = re.compile(r"[\s;,]*")
_TAIL = re.compile(r"\s*\}?\s*")
_PYTHON_TAG = "<|python_tag|>"  # opens Llama 3's calls, where special tokens are not skipped


class JsonCallParser:
    def __init__(self, opening: str, closing: str, names: Collection[str], prefill: str) -> None:
        """`prefill` is the start of the reply, which the caller wrote. It is not in the content,
        but the calls that it begins are reported whole."""
        self.calls = 0
        self._opening, self._closing = opening, closing
        self._names = names
        self._step = self._text if self._opening else self._head
        self._held = self._gap = self._content = ""  # the gap is white space before a call
        self._deltas: list[dict[str, Any]] = []
        self._depth, self._in_string, self._escaped = 0, False, False
        self._broken = False
        self._num_prefilled = 0  # of the characters that are held back
        _, self._deltas = self.push(prefill, last=False)
        in_head = self._step == self._head
        self._num_prefilled = len(self._held) + in_head * len(self._gap + self._opening)

    @property
    def whole(self) -> bool:
        return not (self._broken or self._depth)

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        self._held += text
        while self._step(last):
            pass
        content, deltas, self._content, self._deltas = self._content, self._deltas, "", []
        return content, deltas

    # Each step takes what it can of the held text, and returns whether another should follow.

    def _text(self, last: bool) -> bool:
        if not self._opening:
            self._say(self._held)
            self._held = ""
            return False
        before, opened, after = self._held.partition(self._opening)
        if opened:
            text = before.rstrip()
            self._gap, self._held, self._step = before[len(text) :], after, self._head
        else:
            end = len(before) if last else unfinished_marker(before, self._opening)
            text = before if last and not self.calls else before[:end].rstrip()
            self._held = before[len(text) :]
        self._say(text)
        return bool(opened)

    def _head(self, last: bool) -> bool:
        if not self._opening and self._held.startswith(_PYTHON_TAG):
            self._gap, self._held = self._gap + _PYTHON_TAG, self._held.removeprefix(_PYTHON_TAG)
        if (head := _HEAD.match(self._held, 0, LONGEST_HEAD)) and head[1] in self._names:
            self._begin(head[1], "")
            self._held, self._step = self._held[head.end() :], self._arguments
            return True
        end = self._held.find(self._closing) if self._closing else -1
        if end < 0 and not last and self._held.lstrip()[:1] in "{":
            return False
        if self._whole_call(len(self._held) if end < 0 else end):
            self._step = self._text if self._opening else self._between
        else:
            self._say(self._gap + self._opening)
            self._step = self._text
        return True

    def _between(self, last: bool) -> bool:
        """After a bare call. What parts it from the next is dropped, unless text follows."""
        gap = _BETWEEN_BARE_CALLS.match(self._held)
        assert gap
        if gap.end() == len(self._held):
            return False
        self._gap, self._held, self._step = gap[0].strip(), self._held[gap.end() :], self._head
        return True

    def _arguments(self, last: bool) -> bool:
        end = 0
        for end, character in enumerate(self._held, 1):
            if self._escaped or self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == self._closing[:1]:  # no JSON has it, so the model has left the call
                self._step, self._depth, self._broken, end = self._tail, 0, True, end - 1
                break
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    self._step = self._further_keys
                    break
        if end:
            if not self._deltas:
                self._deltas.append(delta(self.calls - 1, "", ""))
            self._deltas[-1]["function"]["arguments"] += self._held[:end]
        self._held = self._held[end:]
        return self._step != self._arguments

    def _further_keys(self, last: bool) -> bool:
        """Those after the arguments are dropped."""
        text, closed, _ = self._held.partition(self._closing or "\0")
        if not text.strip() and not (closed or last):
            return False
        if text.lstrip().startswith(","):
            try:
                _, end = json.JSONDecoder().raw_decode(text.replace(",", "{", 1).lstrip())
                self._held = "}" + self._held.lstrip()[end:]
            except (ValueError, RecursionError):
                if not (closed or last):
                    return False
        self._step = self._tail
        return True

    def _tail(self, last: bool) -> bool:
        rest = _TAIL.sub("", self._held, count=1)
        if self._closing.startswith(rest) and (not rest or rest != self._closing):
            return False
        self._held = rest.removeprefix(self._closing)
        self._step = self._text if self._opening else self._between
        return True

    def _whole_call(self, end: int) -> bool:
        """Take a call whose keys are in another order, or that has no arguments."""
        text = self._held[:end].lstrip()
        try:
            call, length = json.JSONDecoder().raw_decode(text)
            call = call["function"] if isinstance(call.get("function"), dict) else call
            only_a_name = self._opening or call.keys() <= {"name", "type"}
            arguments = call.get("arguments", call.get("parameters", {} if only_a_name else None))
            if call["name"] not in self._names or not isinstance(arguments, dict):
                return False
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            return False
        if self._opening and text[length:].strip():
            return False
        self._begin(call["name"], json.dumps(arguments))
        self._held = self._held[end + len(self._closing) :] if self._opening else text[length:]
        return True

    def _say(self, text: str) -> None:
        self._content += text[self._num_prefilled :]
        self._num_prefilled = max(self._num_prefilled - len(text), 0)

    def _begin(self, name: str, arguments: str) -> None:
        self._deltas.append(delta(self.calls, name, arguments))
        self.calls, self._num_prefilled = self.calls + 1, 0
