"""Finds the tool calls in a reply as it streams. What is not a call of a known tool stays text."""

import json
import re
import secrets
from collections.abc import Collection

from volery.protos.replies import CallFormat, unfinished_marker
from volery.router.http.transport import Json

_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_TAIL = re.compile(r"\s*\}?\s*")
_LONGEST_HEAD = 256


class CallParser:
    """Whatever way the text is cut, the pieces join to the same content and the same calls."""

    def __init__(self, call_format: CallFormat, names: Collection[str]) -> None:
        self.calls = 0
        self._opening, self._closing, _ = call_format
        self._names = names
        self._step = self._text if self._opening else self._head
        self._held = self._gap = self._content = ""  # the gap is white space before a call
        self._deltas: list[Json] = []
        self._depth, self._in_string, self._escaped = 0, False, False
        self._broken = False

    @property
    def whole(self) -> bool:
        """Whether the arguments of every call have been closed."""
        return not (self._broken or self._depth)

    def push(self, text: str, last: bool) -> tuple[str, list[Json]]:
        """The content that can be sent now, and at most one OpenAI delta for each call."""
        self._held, self._content, self._deltas = self._held + text, "", []
        while self._step(last):
            pass
        return self._content, self._deltas

    # Each step takes what it can of the held text, and returns whether another should follow.

    def _text(self, last: bool) -> bool:
        if not self._opening:
            self._content, self._held = self._content + self._held, ""
            return False
        before, opened, after = self._held.partition(self._opening)
        if opened:
            text = before.rstrip()
            self._gap, self._held, self._step = before[len(text) :], after, self._head
        else:
            end = len(before) if last else unfinished_marker(before, self._opening)
            text = before if last and not self.calls else before[:end].rstrip()
            self._held = before[len(text) :]
        self._content += text
        return bool(opened)

    def _head(self, last: bool) -> bool:
        if (head := _HEAD.match(self._held, 0, _LONGEST_HEAD)) and head[1] in self._names:
            self._begin(head[1], "")
            self._held, self._step = self._held[head.end() :], self._arguments
            return True
        end = self._held.find(self._closing) if self._closing else -1
        if end < 0 and not last and self._held.lstrip()[:1] in "{":
            return False
        end = len(self._held) if end < 0 else end
        if self._whole_call(self._held[:end]):  # its keys are in another order, or it has just one
            self._held = self._held[end + len(self._closing) :]
        else:
            self._content += self._gap + self._opening
        self._step = self._text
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
                    self._step = self._tail
                    break
        if end:
            if not self._deltas:
                self._deltas.append({"index": self.calls - 1, "function": {"arguments": ""}})
            self._deltas[-1]["function"]["arguments"] += self._held[:end]
        self._held = self._held[end:]
        return self._step == self._tail

    def _tail(self, last: bool) -> bool:
        rest = _TAIL.sub("", self._held, count=1)
        if self._closing.startswith(rest) and (not rest or rest != self._closing):
            return False
        self._held, self._step = rest.removeprefix(self._closing), self._text
        return True

    def _whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters", {} if self._opening else None))
            if call["name"] not in self._names or not isinstance(arguments, dict):
                return False
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            return False
        self._begin(call["name"], json.dumps(arguments))
        return True

    def _begin(self, name: str, arguments: str) -> None:
        call = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
        self._deltas.append(call | {"function": {"name": name, "arguments": arguments}})
        self.calls += 1
