"""Llama 3's calls: the whole reply is {"name": ..., "parameters": ...}, or several with `;`."""

from collections.abc import Sequence

from volery.common.text.formats.base import CallFormat, CallParser, Json, Schemas
from volery.common.text.formats.history import one_call_in_a_turn
from volery.common.text.formats.json_calls import JsonCallParser
from volery.common.text.formats.rules import Rules
from volery.protos.api.request import ReplyForm


class Llama(CallFormat):
    name, takes_prefill = "llama", True

    def recognises(self, template: str) -> bool:
        return '"parameters"' in template and "<function=" not in template

    def history(self, messages: list[Json], tools: Sequence[object], template: str) -> list[Json]:
        return one_call_in_a_turn(messages)

    def parser(self, tools: Schemas, prefill: str = "") -> CallParser:
        return JsonCallParser("", "", tools, prefill)

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        call = rules.json_call(form, "parameters")
        calls = call + f' ("; " {call})*' * form.many_calls
        if guard is None:
            return calls
        return f"{calls} | " + rules.terminal(rf"/[^{{\s](?s:.*)/{guard}")


LLAMA = Llama()
