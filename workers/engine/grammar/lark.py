"""Writes a request's constraints as a grammar, in llguidance's dialect of Lark."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from volery.common.text.formats import formats_of
from volery.common.text.formats.parts.rules import Rules, literal
from volery.protos.api.request import ReplyForm
from volery.workers.engine.grammar.prefill import Prefill
from volery.workers.engine.grammar.simplify import simplify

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
        """Raises ValueError for what cannot be enforced."""
        form = self._constraints.form
        rules = Rules(self._marker_ids, lambda schema: simplify(schema, self.prefill.order))
        call_format, reasoning = formats_of(form)
        guard, calls = reasoning.guard(form), ""
        answer = self._answer(rules, guard) if self._constraints.answer else ""
        if form.tools:
            text_guard = None if answer or form.must_call else guard
            calls = rules.rule(call_format.grammar(rules, form, text_guard))
        start = reasoning.grammar(rules, form, answer, calls)
        return "\n".join([_OPTIONS, f"start: {start}", *rules.lines])

    def _answer(self, rules: Rules, guard: str) -> str:
        from llguidance import regex_to_lark

        schema, regex, choices, _ = self._constraints
        if schema:
            return rules.json(rules.schema(schema))
        if regex is not None:
            text = f"/{regex_to_lark(regex, 'd') or '(?:)'}/"
        else:
            text = " | ".join(map(literal, choices))
        return rules.terminal(f"({text}){guard}")
