"""Mistral's [THINK], and its calls: [TOOL_CALLS]name[ARGS]{...}, or in older models a JSON list."""

import hashlib
import re
from collections.abc import Sequence

from volery.common.text.formats.parts.base import CallFormat
from volery.common.text.formats.parts.blocks import Block
from volery.common.text.formats.parts.history import one_system_message
from volery.common.text.formats.parts.lists import CallList, ListParser
from volery.common.text.formats.parts.parser import CallParser, Json
from volery.common.text.formats.parts.reader import Reading
from volery.common.text.formats.parts.rules import Rules, literal
from volery.protos.api.request import ReplyForm

_OPENING, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "[a-zA-Z0-9]{9}"
_HEAD = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")


class _Parser(CallParser):
    opening = _OPENING

    def _call(self) -> Reading[None]:
        if (yield from self._head(_HEAD)):
            self._end((yield from self._reader.brackets(self._add)))


class Mistral(CallFormat):
    name, markers, parser = "mistral", (_OPENING, _CALL_ID, _ARGS), _Parser

    def recognises(self, template: str) -> bool:
        return _OPENING in template and _ARGS in template

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """Its templates do not read `reasoning_content`."""
        opening, closing = MISTRAL_THINK.markers
        for message in messages:
            reasoning = message.get("reasoning_content")
            if reasoning and message["role"] == "assistant" and opening in template:
                message["content"] = opening + reasoning + closing + message["content"]
        return _with_short_ids(one_system_message(messages))

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        middle = f"({rules.marker(_CALL_ID)} /{_ID}/)? {rules.marker(_ARGS)}"
        calls = (
            f"{literal(name)} {middle} {rules.json(rules.schema(x))}" for name, x in form.tools
        )
        return rules.marked_calls(_OPENING, " | ".join(calls), form.many_calls, guard)


class _ListParser(ListParser):
    opening = _OPENING


class MistralList(CallList):
    name, markers, parser = "mistral-list", (_OPENING,), _ListParser
    last_keys = rf'(/, ?/ "\"id\"" /: ?/ /"{_ID}"/)?'

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """With no marker for instructions, a template puts them before the user's last text, but
        drops them if a result follows it."""
        messages = _with_short_ids(one_system_message(messages))
        users = [x for x in messages if x["role"] == "user"]
        if users and messages[0]["role"] == "system" and "[SYSTEM_PROMPT]" not in template:
            users[-1]["content"] = f"{messages.pop(0)['content']}\n\n{users[-1]['content']}"
        return super().history(messages, tools, template)


def _with_short_ids(messages: list[Json]) -> list[Json]:
    """The templates refuse an id that is not nine letters and digits."""

    def short(given: str) -> str:
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()
        return given if re.fullmatch(_ID, given) else digest[:9]

    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [x | {"id": short(x["id"])} for x in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id", ""))
    return messages


MISTRAL, MISTRAL_LIST = Mistral(), MistralList()
MISTRAL_THINK = Block("mistral", "[THINK]", "[/THINK]")
