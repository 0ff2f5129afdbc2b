"""Writes a request's constraints as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from volery.common.text.formats import END_THINK, THINK, call_format_of
from volery.protos.api.request import ReplyForm
from volery.workers.engine.grammar.prefill import Prefill
from volery.workers.engine.grammar.simplify import simplify

# With free white space, a model that is at a loss writes it without end.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# llguidance would work out all the text that a grammar leaves no choice in, as soon as it gets
# there and with no limit. A short schema can force gigabytes, on a path that no trial takes.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Constraints(NamedTuple):
    """All that a grammar depends on. At most one of the first three is set."""

    schema: str | None
    regex: str | None
    choice: Sequence[str]
    form: ReplyForm

    @property
    def answer(self) -> str | None:
        """The kind of a reply that is no call, if it is constrained."""
        return "json" if self.schema else "text" if self.choice or self.regex is not None else None


class LarkWriter:
    def __init__(self, constraints: Constraints, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are special tokens."""
        self._constraints, self._marker_ids = constraints, marker_ids
        self.prefill = Prefill(constraints.form, constraints.answer)

    def grammar(self) -> str:
        """Raises Unenforceable."""
        form = self._constraints.form
        # Free text must not open like a reasoning block, or the grammar would apply inside it.
        guard = f" & ~/\\s*{THINK}(?s:.*)/" * (form.reasoning == "allowed")
        answers = ["answer"] * bool(self._constraints.answer)
        rules = self._answer(guard) if answers else []
        if form.tools:
            rules += self._calls(form, None if answers or form.must_call else guard)
            answers.append("calls")
        thought = ""
        if form.reasoning != "none":
            opening = self._marker(THINK) if form.reasoning == "allowed" else ""
            thought = f"({opening} thought /\\n\\n?/?){'?' * bool(opening)}"
            rules += self._text_through("thought", END_THINK, "")
        return "\n".join([_OPTIONS, f"start: {thought} ({' | '.join(answers)})", *rules])

    def _calls(self, form: ReplyForm, guard: str | None) -> list[str]:
        """With a `guard`, the reply may be text too."""
        opening, closing, key = call_format_of(form)
        rules, bodies = [], []
        for number, (name, schema) in enumerate(form.tools):
            # Cut as JSON is: the lexer is greedy, and one long lexeme would shut a JSON answer out.
            first, value, second = (json.dumps(json.dumps(x)) for x in ("name", name, key))
            bodies.append(f'"{{" {first} /: ?/ {value} /, ?/ {second} /: ?/ arguments{number} "}}"')
            rules.append(f"arguments{number}: {self._json(schema)}")
        rules.append(f"call: {' | '.join(bodies)}")
        bare = "call" + ' ("; " call)*' * form.many_calls
        if not opening and guard is None:
            return [*rules, f"calls: {bare}"]
        if not opening:
            return [*rules, f"calls: {bare} | PLAIN", rf"PLAIN: /[^{{\s](?s:.*)/{guard}"]
        rules.append(f'rest: "\\n" call "\\n" {self._marker(closing)}')
        more = f'("\\n" {self._marker(opening)} rest)*' * form.many_calls
        if guard is None:
            return [*rules, f"calls: {self._marker(opening)} rest {more}"]
        rules += [*self._text_through("lead", opening, guard), f"PLAIN: {_without(opening)}{guard}"]
        return [*rules, f"calls: PLAIN | lead rest {more}"]

    def _text_through(self, rule: str, marker: str, guard: str) -> list[str]:
        text = rule.upper()
        if marker not in self._marker_ids:
            return [f"{rule}[lazy]: {text}", f"{text}: (/(?s:.*)/ {json.dumps(marker)}){guard}"]
        return [f"{rule}: {text}? {self._marker(marker)}", f"{text}: {_without(marker)}{guard}"]

    def _marker(self, marker: str) -> str:
        token = self._marker_ids.get(marker)
        return json.dumps(marker) if token is None else f"<[{token}]>"

    def _answer(self, guard: str) -> list[str]:
        from llguidance import regex_to_lark

        schema, regex, choices, _ = self._constraints
        if schema:
            return [f"answer: {self._json(schema)}"]
        if regex is not None:
            text = f"/{regex_to_lark(regex, 'd') or '(?:)'}/"
        else:
            text = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        return ["answer: ANSWER", f"ANSWER: ({text}){guard}"]

    def _json(self, schema: str) -> str:
        simple = simplify(json.loads(schema), self.prefill.order)
        return f"%json {json.dumps(simple | {'x-guidance': _JSON_OPTIONS})}"


def _without(marker: str) -> str:
    return f"/(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(marker)} /(?s:.*)/)"
