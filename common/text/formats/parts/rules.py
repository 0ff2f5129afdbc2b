"""The rules of one grammar, in llguidance's dialect of Lark, as formats write them."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from volery.protos.api.request import ReplyForm

# With free white space, a model that is at a loss writes it without end.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ANY_TEXT = "/(?s:.*)/"


class Rules:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(
        self, marker_ids: Mapping[str, int], simplify: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> None:
        """`marker_ids` has the markers that are special tokens."""
        self.lines: list[str] = []
        self._marker_ids, self._simplify = marker_ids, simplify
        self._count = 0

    def name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def rule(self, body: str, name: str = "") -> str:
        name = name or self.name()
        self.lines.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, self.name("TEXT"))

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_ids

    def marker(self, marker: str) -> str:
        return f"<[{self._marker_ids[marker]}]>" if self.is_token(marker) else literal(marker)

    def schema(self, text: str) -> dict[str, Any]:
        """With only the keywords that llguidance has, and all definitions in `$defs`."""
        return self._simplify(json.loads(text))

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def json_call(self, form: ReplyForm, arguments_key: str, last_keys: str = "") -> str:
        """{"name": ..., `arguments_key`: ...} for any of the tools."""
        bodies = []
        for name, schema in form.tools:
            # Cut as JSON is: the lexer is greedy, and one long lexeme would shut a JSON answer out.
            first, value, second = (literal(json.dumps(x)) for x in ("name", name, arguments_key))
            arguments = f"{second} /: ?/ {self.json(self.schema(schema))}"
            bodies.append(f'"{{" {first} /: ?/ {value} /, ?/ {arguments} {last_keys} "}}"')
        return self.rule(" | ".join(bodies))

    def text_through(self, marker: str, guard: str = "") -> str:
        """Any text, and then the marker."""
        if self.is_token(marker):
            return self.rule(f"{self.text_without(marker, guard)}? {self.marker(marker)}")
        text = self.terminal(f"({ANY_TEXT} {literal(marker)}){guard}")
        name = self.name()
        self.lines.append(f"{name}[lazy]: {text}")
        return name

    def text_without(self, marker: str, guard: str = "") -> str:
        return self.terminal(f"/(?s:.+)/ & {without(marker)}{guard}")

    def marked_calls(
        self, opening: str, rest: str, many: bool, guard: str | None, between: str = ""
    ) -> str:
        """Calls that are each `opening` and then `rest`. With a `guard`, text may lead up to them
        or take their place."""
        rest = self.rule(rest)
        more = f"({between} {self.marker(opening)} {rest})*" if many else ""
        if guard is None:
            return f"{self.marker(opening)} {rest} {more}"
        lead = self.text_through(opening, guard)
        return f"{self.text_without(opening, guard)} | {lead} {rest} {more}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def optional(expression: str, required: bool = False) -> str:
    return f"({expression})" if required else f"({expression})?"


def without(text: str) -> str:
    return f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})"
