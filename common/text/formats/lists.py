"""Calls that are a marker and then a JSON list of {"name": ..., "arguments": ...}."""

import re
from collections.abc import Sequence

import orjson

from volery.common.text.formats.base import CallFormat, CallParser, Json, Schemas
from volery.common.text.formats.reader import CallReader, Reading, as_json
from volery.common.text.formats.rules import Rules
from volery.protos.api.request import ReplyForm

_FIRST, _NEXT = re.compile(r"\s*(?:\[\s*)?(?=\{)"), re.compile(r"\s*(?:,\s*(?=\{)|(\]))")


class CallList(CallFormat):
    opening: str
    closing = ""
    last_keys = ""  # in the grammar of a call, after its arguments

    def recognises(self, template: str) -> bool:
        return self.opening in template

    def history(self, messages: list[Json], tools: Sequence[object], template: str) -> list[Json]:
        """A template that does not read `tool_calls` finds them in the content."""
        for message in messages if "tool_calls" not in template else ():
            if calls := message.pop("tool_calls", None):
                listed = as_json([call["function"] for call in calls])
                message["content"] += self.opening + listed + self.closing
        return messages

    def parser(self, tools: Schemas, prefill: str = "") -> CallParser:
        return _Parser(self.opening, self.closing, tools)

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        call = rules.json_call(form, "arguments", self.last_keys)
        more = f"(/, ?/ {call})*" * form.many_calls
        closing = f"{rules.marker(self.closing)}?" if self.closing else ""
        return rules.marked_calls(
            self.opening, f'" "? "[" {call} {more} "]" {closing}', False, guard
        )


class _Parser(CallReader):
    """A call's keys come in any order, so each call is sent when it is whole."""

    def __init__(self, opening: str, closing: str, tools: Schemas) -> None:
        super().__init__(opening, tools)
        self._closing = re.compile(rf"\s*{re.escape(closing)}") if closing else None

    def _call(self) -> Reading[None]:
        if not (gap := (yield from self._reader.match(_FIRST))):
            return self._say(self._opening)
        lead = self._opening
        while gap and not gap.lastindex:
            parts: list[str] = []
            yield from self._reader.brackets(parts.append)
            if not self._take(text := "".join(parts)):
                return self._say(lead + gap[0] + text)
            lead, gap = "", (yield from self._reader.match(_NEXT))
        if self._closing:
            yield from self._reader.match(self._closing)

    def _take(self, text: str) -> bool:
        try:
            call = orjson.loads(text)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            if name not in self._tools or not isinstance(arguments, dict):
                return False
            written = as_json(arguments)
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        self._begin(name)
        self._add(written)
        self._end()
        return True
