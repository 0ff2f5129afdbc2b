"""Reasoning that is one block at the start of a reply, between two markers."""

from volery.common.text.formats.parts.base import ReasoningFormat, Splitter
from volery.common.text.formats.parts.reader import unfinished_marker
from volery.common.text.formats.parts.rules import ANY_TEXT, Rules, literal
from volery.protos.api.request import Reasoning, ReplyForm


class Block(ReasoningFormat):
    def __init__(self, name: str, opening: str, closing: str, label: str = "") -> None:
        """`label` is text that follows the opening marker, and is no part of the reasoning."""
        self.name, self.markers = name, (opening, closing)
        self._label, self._opening, self._closing = label, opening + label, closing

    def recognises(self, template: str) -> bool:
        return any(marker in template for marker in self.markers)

    def progress(self, prefill: str, prompt_tail: str) -> tuple[Reasoning, str]:
        if self._closing in prefill:
            return "none", prefill.partition(self._closing)[2].lstrip("\n")
        if prefill.lstrip().startswith(self._opening):
            return "begun", ""
        if prefill.strip():
            return "none", prefill
        if (tail := prompt_tail.rstrip()).endswith(self._closing):
            return "none", ""
        return "begun" if tail.endswith(self._opening) else "allowed", ""

    def splitter(self, form: ReplyForm) -> Splitter:
        return _Splitter(self._opening, self._closing, begun=form.reasoning == "begun")

    def guard(self, form: ReplyForm) -> str:
        """Free text must not open like a block, or the grammar would apply inside it."""
        if form.reasoning != "allowed":
            return ""
        return rf" & ~(/\s*/ {literal(self.markers[0])} {ANY_TEXT})"

    def grammar(self, rules: Rules, form: ReplyForm, answer: str, calls: str) -> str:
        reply = f"({' | '.join(filter(None, [answer, calls]))})"
        if form.reasoning == "none":
            return reply
        thought = rf"{rules.text_through(self._closing)} /\n\n?/?"
        if form.reasoning == "begun":
            return f"{thought} {reply}"
        label = literal(self._label) if self._label else ""
        return f"({rules.marker(self.markers[0])} {label} {thought})? {reply}"


class _Splitter:
    """It drops the line breaks around the markers."""

    def __init__(self, opening: str, closing: str, begun: bool) -> None:
        self._opening, self._closing = opening, closing
        self._inside, self._done = begun, False
        self._at_start = begun  # of a part, where line breaks are dropped
        self._held: list[str] = []

    def push(self, text: str, last: bool) -> tuple[str, str]:
        self._held.append(text)
        if not (self._done or last or text.strip()):  # a long run of blanks is read only once
            return "", ""
        text, self._held, reasoning = "".join(self._held), [], ""
        if not (self._inside or self._done):
            if (opening := text.lstrip()).startswith(self._opening):
                text, self._inside, self._at_start = opening[len(self._opening) :], True, True
            elif self._opening.startswith(opening) and not last:
                self._held = [text]
                return "", ""
            else:
                self._done = True
        if not self._done:
            reasoning, closed, text = self._trimmed(text).partition(self._closing)
            if not closed:
                end = len(reasoning) if last else unfinished_marker(reasoning, self._closing)
                safe = reasoning[:end].rstrip("\n")
                self._held = [reasoning[len(safe) :]]
                return safe, ""
            self._done = self._at_start = True
        return reasoning.rstrip("\n"), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip("\n")
            self._at_start = not text
        return text
