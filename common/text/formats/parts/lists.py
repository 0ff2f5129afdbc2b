"""Calls that are a marker and then a JSON list of {"name": ..., "arguments": ...}."""

from collections.abc import Sequence

from volery.common.text.formats.parts.base import CallFormat
from volery.common.text.formats.parts.json_calls import JsonCallParser
from volery.common.text.formats.parts.parser import Json, as_json
from volery.common.text.formats.parts.reader import Reading
from volery.common.text.formats.parts.rules import Rules
from volery.protos.api.request import ReplyForm


class ListParser(JsonCallParser):
    closing = ""

    def _call(self) -> Reading[None]:
        lead = self.opening + (yield from self._reader.run_of())
        lead += yield from self._reader.skip("[")
        while (yield from self._object(lead)):
            yield from self._closing("]")
            if not (lead := (yield from self._reader.skip(","))):
                yield from self._closing(self.closing)
                return


class CallList(CallFormat):
    parser: type[ListParser]
    last_keys = ""  # in the grammar of a call, after its arguments

    def recognises(self, template: str) -> bool:
        return self.parser.opening in template

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """A template that does not read `tool_calls` finds them in the content."""
        if "tool_calls" in template:
            return messages
        for message in messages:
            if calls := message.pop("tool_calls", None):
                listed = as_json([call["function"] for call in calls])
                message["content"] += self.parser.opening + listed + self.parser.closing
        return messages

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        call = rules.json_call(form, "arguments", self.last_keys)
        more = f"(/, ?/ {call})*" if form.many_calls else ""
        closing = f"{rules.marker(self.parser.closing)}?" if self.parser.closing else ""
        rest = f'" "? "[" {call} {more} "]" {closing}'
        return rules.marked_calls(self.parser.opening, rest, many=False, guard=guard)
