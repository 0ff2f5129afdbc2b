"""Llama 3's calls: the whole reply is {"name": ..., "parameters": ...}, or several with `;`."""

import re
from collections.abc import Sequence
from string import whitespace

from volery.common.text.formats.parts.base import CallFormat
from volery.common.text.formats.parts.history import one_call_in_a_turn
from volery.common.text.formats.parts.json_calls import JsonCallParser
from volery.common.text.formats.parts.parser import Json
from volery.common.text.formats.parts.reader import Reading
from volery.common.text.formats.parts.rules import Rules
from volery.protos.api.request import ReplyForm

_PYTHON_TAG = "<|python_tag|>"  # opens the calls, where special tokens are not skipped
_BOTH_KEYS = re.compile(r'"name"[\w :,]{0,20}"parameters"')  # as a template explains a call


class _Parser(JsonCallParser):
    opening = ""

    def _text_and_calls(self) -> Reading[None]:
        yield from self._call()
        yield from self._reader.rest(self._say)

    def _call(self) -> Reading[None]:
        lead = yield from self._reader.skip(_PYTHON_TAG)
        while (yield from self._object(lead)):
            yield from self._reader.run_of(f"{whitespace};,")
            lead = ""


class Llama(CallFormat):
    name, parser, takes_prefill = "llama", _Parser, True

    def recognises(self, template: str) -> bool:
        return bool(_BOTH_KEYS.search(template)) and "<function=" not in template

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        return one_call_in_a_turn(messages)

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        call = rules.json_call(form, "parameters")
        calls = f'{call} ("; " {call})*' if form.many_calls else call
        if guard is None:
            return calls
        return f"{calls} | " + rules.terminal(rf"/[^{{\s](?s:.*)/{guard}")


LLAMA = Llama()
