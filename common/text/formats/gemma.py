"""Gemma 4's thought channel, and its calls, whose keys are bare and whose strings have no escapes.

<|channel>thought\\nreasoning<channel|><|tool_call>call:name{key:<|"|>text<|"|>,n:[1]}<tool_call|>
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from volery.common.text.formats.parts import schemas
from volery.common.text.formats.parts.base import CallFormat
from volery.common.text.formats.parts.blocks import Block
from volery.common.text.formats.parts.history import text_into_reasoning
from volery.common.text.formats.parts.parser import CallParser, Json, as_json
from volery.common.text.formats.parts.reader import Reading
from volery.common.text.formats.parts.rules import Rules, literal, optional, without
from volery.protos.api.request import ReplyForm

_OPENING, _CLOSING, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_HEAD = re.compile(r"\s*call:([\w.-]+)\{")
_KEY_WORD = r'[^\x00-\x20\s{}\[\],:<"]+'
_BARE_KEY = f"{_KEY_WORD}( {_KEY_WORD})*"


class _Parser(CallParser):
    opening = _OPENING

    def _call(self) -> Reading[None]:
        """Respells the arguments as JSON, mark by mark."""
        if not (yield from self._head(_HEAD)):
            return
        self._add("{")
        nesting, at_key = ["{"], True
        while nesting:
            parts: list[str] = []
            marks = _QUOTE, _CLOSING, *("{}[],:" if at_key else "{}[],")
            if (mark := (yield from self._reader.until(parts.append, *marks))) in ("", _CLOSING):
                return
            if word := "".join(parts).strip():
                self._add(as_json(word.strip('"')) if at_key else schemas.read_value(word)[1])
            if mark == _QUOTE:
                self._add('"')
                if not (yield from self._reader.until(self._add_to_string, _QUOTE)):
                    return
                self._add('"')
                continue
            self._add(f"{mark} " if mark in ",:" else mark)
            if mark in "{[":
                nesting.append(mark)
            elif mark in "}]":
                nesting.pop()
            at_key = mark in "{," and nesting[-1] == "{"
        self._end()
        yield from self._closing(_CLOSING)


class Gemma(CallFormat):
    name, markers, parser = "gemma", (_OPENING, _CLOSING, _QUOTE), _Parser
    stops, reads_refs = ("<|tool_response>",), False

    def recognises(self, template: str) -> bool:
        return _OPENING in template

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """Its templates put a call's text after the result, and end the model's turn there.
        The first ones take results only as part of the message that made the calls."""
        text_into_reasoning(messages)
        if "tool_call_id" in template or "tool_responses" not in template:
            return messages
        kept: list[Json] = []
        names: dict[str, str] = {}
        for message in messages:
            if message["role"] == "tool" and names:
                name = names.get(message.get("tool_call_id", ""), message.get("name", "unknown"))
                result = {"name": name, "response": message["content"]}
                kept[-1].setdefault("tool_responses", []).append(result)
            else:
                kept.append(message)
                names = {x["id"]: x["function"]["name"] for x in message.get("tool_calls", ())}
        return kept

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        calls = []
        for name, text in form.tools:
            root = rules.schema(text)
            calls.append(f"{literal(f'call:{name}')} {_Values(rules, root).of(root)}")
        rest = f"({' | '.join(calls)}) {rules.marker(_CLOSING)}"
        return rules.marked_calls(_OPENING, rest, form.many_calls, guard)


class _Values:
    """The grammar of one tool's arguments."""

    def __init__(self, rules: Rules, root: Json) -> None:
        self._rules, self._root = rules, root
        self._names: dict[str, str] = {}  # of each schema's rule, as a schema may hold itself

    def of(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = name = self._rules.name()
            options = schemas.options(schema, self._root)
            bodies = [self._typed(x, kind) for x in options for kind in sorted(schemas.types_of(x))]
            if not bodies:
                raise ValueError("no answer obeys it")
            self._rules.rule(" | ".join(bodies), name)
        return self._names[key]

    def _typed(self, option: Json, kind: str) -> str:
        schemas.refuse(option)
        if kind == "string":
            return self._string(schemas.string_pattern(option))
        if kind == "array":
            return self._array(option)
        if kind == "object":
            return self._object(option)
        value = self._rules.json(option | {"type": kind})
        return f'{value} | "None"' if kind == "null" else value  # as templates write it

    def _string(self, pattern: str) -> str:
        quote, text = self._rules.marker(_QUOTE), f"({pattern} & {without(_QUOTE)})"
        if self._rules.is_token(_QUOTE):
            return f"{quote} {self._rules.terminal(text)} {quote}"
        return self._rules.terminal(f"{quote} {text} {quote}")

    def _array(self, option: Json) -> str:
        schemas.refuse(option, "enum", "prefixItems")
        least, most = option.get("minItems", 0), option.get("maxItems")
        if most == 0 or option.get("items") is False:
            return '"[" "]"'
        item = self.of(option.get("items", True))
        times = f"{max(least - 1, 0)},{most - 1 if most else ''}"
        items = item if most == 1 else f'{item} ("," {item}){{{times}}}'
        return f'"[" {optional(items, required=least > 0)} "]"'

    def _object(self, option: Json) -> str:
        """Its keys are sorted, as the template writes them."""
        members = sorted(schemas.members(option), key=lambda x: x[0].lower(), reverse=True)
        first = later = ""  # the members from here on: with none before them, and after one
        if (schema := schemas.unnamed(option)) is not False:
            member = f'/{_BARE_KEY}/ ":" {self.of(schema)}'
            first = f'({member} ("," {member})*)?'
        for key, schema, required in members:
            name = literal(key) if re.fullmatch(_BARE_KEY, key) else self._string(literal(key))
            member = f'{name} ":" {self.of(schema)}'
            if first and not required:
                first = self._rules.rule(f"{member} {later} | {first}")
            else:
                first = self._rules.rule(optional(f"{member} {later}", required))
            later = self._rules.rule(optional(f'"," {member}', required) + f" {later}")
        return f'"{{" {first} "}}"'


GEMMA_CALLS = Gemma()
GEMMA_THOUGHT = Block("gemma", "<|channel>", "<channel|>", label="thought")
