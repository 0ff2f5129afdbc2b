"""<tool_call>{"name": ..., "arguments": ...}</tool_call>, of Hermes, Qwen2.5 and Qwen3."""

from volery.common.text.formats.parts.base import CallFormat
from volery.common.text.formats.parts.json_calls import JsonCallParser
from volery.common.text.formats.parts.reader import Reading
from volery.common.text.formats.parts.rules import Rules
from volery.protos.api.request import ReplyForm

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_OTHER_FORMATS = "<function=", "<arg_key>", "<invoke", "<tool_calls>"  # that have the same tag


class _Parser(JsonCallParser):
    opening = OPENING

    def _call(self) -> Reading[None]:
        if (yield from self._object(OPENING)):
            yield from self._closing(CLOSING)


class Hermes(CallFormat):
    name, markers, parser = "hermes", (OPENING, CLOSING), _Parser
    takes_prefill = True

    def recognises(self, template: str) -> bool:
        return OPENING in template and not any(x in template for x in _OTHER_FORMATS)

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        rest = rf'"\n" {rules.json_call(form, "arguments")} "\n" {rules.marker(CLOSING)}'
        return rules.marked_calls(OPENING, rest, form.many_calls, guard, r'"\n"')


HERMES = Hermes()
