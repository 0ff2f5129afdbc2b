"""The calls of Qwen3.5 and Qwen3-Coder. A string has no quotes, so the schema gives each type.

<tool_call>
<function=name>
<parameter=key>
value
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from volery.common.text.formats.hermes import CLOSING, OPENING
from volery.common.text.formats.parts import schemas
from volery.common.text.formats.parts.base import CallFormat
from volery.common.text.formats.parts.history import one_system_message
from volery.common.text.formats.parts.parser import CallParser, Json, Schemas, as_json
from volery.common.text.formats.parts.reader import Reading
from volery.common.text.formats.parts.rules import Rules, literal, optional, without
from volery.protos.api.request import ReplyForm

_END = "</parameter>"
_FUNCTION = re.compile(r"\s*<function=([^\s<>]+)>")
_TAG = re.compile(rf"\s*(?:<parameter=([^>\n]*)>|(</function>)|{CLOSING})")

_WORDS: dict[object, str] = {None: "null|None", True: "true|True", False: "false|False"}
# The texts that would be read as another type, where an argument may have that type.
_LOOKS_LIKE = {
    "null": _WORDS[None],
    "boolean": f"{_WORDS[True]}|{_WORDS[False]}",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


class _Parser(CallParser):
    opening = OPENING

    def __init__(self, tools: Schemas, prefill: str = "") -> None:
        super().__init__(tools, prefill)
        self._types = {name: schemas.argument_types(x) for name, x in tools.items()}

    def _call(self) -> Reading[None]:
        if not (yield from self._head(_FUNCTION)):
            return
        self._add("{")
        comma = ""
        while (tag := (yield from self._reader.match(_TAG))) and tag[1] is not None:
            self._add(f"{comma}{as_json(tag[1])}: ")
            comma = ", "
            if not (yield from self._value(self._types_of(tag[1]))):
                return
        if tag:
            self._add("}")
            self._end()
            if tag[2]:
                yield from self._closing(CLOSING)

    def _types_of(self, key: str) -> frozenset[str]:
        try:
            return self._types[self._name](key)
        except schemas.UNREADABLE:  # a call that is not held may have any schema
            return schemas.TYPES

    def _value(self, types: frozenset[str]) -> Reading[bool]:
        """Returns whether it was closed. A string is sent as it comes."""
        yield from self._reader.skip("\n")
        if types == {"string"}:
            self._add('"')
            if end := (yield from self._reader.until(self._add_to_string, f"\n{_END}", _END)):
                self._add('"')
            return bool(end)
        parts: list[str] = []
        bracket = {"[": "array", "{": "object"}.get((yield from self._reader.peek()))
        if bracket in types and types != schemas.TYPES:  # its strings may spell a tag
            yield from self._reader.brackets(parts.append)
        if end := (yield from self._reader.until(parts.append, f"\n{_END}", _END)):
            kind, value = schemas.read_value(text := "".join(parts))
            is_text = "string" in types and (kind == "string" or kind not in types)
            self._add(as_json(text) if is_text else value)
        return bool(end)


class QwenXml(CallFormat):
    name, markers, parser = "qwen-xml", (OPENING, CLOSING), _Parser

    def recognises(self, template: str) -> bool:
        return all(x in template for x in (OPENING, "<function=", "<parameter="))

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """Its templates fail on arguments that are no object, as those of a call cut short."""
        for message in messages:
            if "tool_calls" in message:
                message["tool_calls"] = list(map(_with_an_object, message["tool_calls"]))
        return one_system_message(messages)

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        calls = []
        for name, text in form.tools:
            head, root = literal(f"<function={name}>\n"), rules.schema(text)
            types = schemas.argument_types(root)
            for option in schemas.options(root, root):
                calls.append(f"{head} {_parameters(rules, option, root, types)}")
        if not calls:
            raise ValueError("no answer obeys it")
        rest = rf'"\n" ({" | ".join(calls)}) "</function>\n" {rules.marker(CLOSING)}'
        rest += r' "\n"?'  # between calls, and in Nemotron's template after the last one too
        return rules.marked_calls(OPENING, rest, form.many_calls, guard)


def _with_an_object(call: Json) -> Json:
    if isinstance(call["function"]["arguments"], dict):
        return call
    return call | {"function": call["function"] | {"arguments": {}}}


def _parameters(
    rules: Rules, option: Json, root: Json, types: Callable[[str], frozenset[str]]
) -> str:
    parts = []
    for key, schema, required in schemas.members(option):
        if re.search(r"[>\n]|.{200}", key):
            raise ValueError(f"a parameter called {key[:40]!r} in this format of tool calls")
        tag = literal(f"<parameter={key}>\n")
        value = _value(rules, schema, root, types(key))
        parts.append(optional(f"{tag} {value}", required))
    if (schema := schemas.unnamed(option)) is not False:
        value = _value(rules, schema, root, types(""))
        parts.append(rf"(/<parameter=[^>\n]{{1,200}}>\n/ {value})*")
    return " ".join(parts)


def _value(rules: Rules, schema: Any, root: Json, read_as: frozenset[str]) -> str:
    """The lexer is greedy, so all that is not JSON is one terminal, with the closing tag in it."""
    texts, values = [], []
    others = "".join(rf" & ~/\s*({x})\s*/" for kind, x in _LOOKS_LIKE.items() if kind in read_as)
    for option in schemas.options(schema, root):
        schemas.refuse(option)
        types = schemas.types_of(option)
        if not option:
            texts.append(f"/(?s:.*)/ & {without(_END)}")
            continue
        if "string" in types:
            texts.append(f"{schemas.string_pattern(option)} & {without(_END)}{others}")
        for word, spellings in _WORDS.items():
            listed = any(x is word for x in option.get("enum", [word]))  # as 1 == True
            if listed and schemas.type_of(word) in types:
                texts.append(f"/{spellings}/")
        if option.keys() == {"type"}:
            texts += [f"/{_LOOKS_LIKE[x]}/" for x in ("integer", "number") if x in types]
            types -= {"integer", "number"}
        if rest := types - {"string", "null", "boolean"}:
            values.append(option | {"type": sorted(rest)})
    end, bodies = literal(f"\n{_END}\n"), []
    if texts:
        bodies.append(rules.terminal(f"({' | '.join(f'({x})' for x in texts)}) {end}"))
    if values:
        bodies.append(f"{rules.json({'anyOf': values, '$defs': root['$defs']})} {end}")
    if not bodies:
        raise ValueError("no answer obeys it")
    return rules.rule(" | ".join(bodies))


QWEN_XML = QwenXml()
