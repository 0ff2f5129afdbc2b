"""Reads the start of an answer that a user has written.

A grammar allows one layout of JSON, as a model that is at a loss would write white space without
end. Users may use any layout, so their JSON is respelt in the grammar's before it is matched.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from volery.common.text.formats.hermes import CLOSING, HERMES, OPENING
from volery.protos.api.request import ReplyForm

_SPACE = " \t\n\r"
_TOKEN = re.compile(
    rf'(?P<space>[{_SPACE}]*)(?:"(?P<string>(?:[^"\\]|\\[^u]|\\u\w{{4}})*+)(?P<end>"|\\.*|)'
    rf"|(?P<word>[\w.+-]+)|(?P<mark>{OPENING}|{CLOSING}|.)|\Z)",
    re.DOTALL,
)


class Marker(str):
    """A marker that stands for itself, and is not part of a string."""


class _Object(NamedTuple):
    keys: list[str]
    cut: str | None = None  # the start of a key that the prefill ends in


class Prefill:
    def __init__(self, form: ReplyForm, answer: str | None) -> None:
        """`answer` is the kind of a reply that is no call: "json", "text", or None for any."""
        self.pieces: list[str] = []
        self.ends_word = False  # so the output may not go on with a number's digits
        self._objects: list[_Object] = []
        text = form.prefill if form.reasoning != "begun" else ""
        plain, rest = _split(text, form, answer)
        self.pieces.append(plain)
        self._respell(rest)

    def order(self, names: Iterable[str]) -> list[str]:
        """A grammar has each object's properties in one order, which must be the prefill's."""
        known = dict.fromkeys(names)
        first: list[str] = []
        for keys, cut in reversed(self._objects):
            if all(key in known for key in keys):
                begun = [x for x in known if cut and x.startswith(cut) and x not in keys]
                at = len(first)
                for key in reversed(keys + begun[:1]):  # each goes before the one that follows it
                    if key not in first:
                        first.insert(at, key)
                    at = first.index(key)
        return [*dict.fromkeys(first) | known]

    def _respell(self, text: str) -> None:
        pieces, last, after_word = self.pieces, "", False
        nesting: list[int | None] = []  # for an object, its place in `_objects`
        for token in _TOKEN.finditer(text):
            space, string, end, word, mark = token.groups()
            if string is None and not (word or mark):  # the end
                self.ends_word = bool(space) and after_word
                if self.ends_word and last[0].isalpha() and last not in ("true", "false", "null"):
                    pieces.append(" ")  # which no grammar takes
                pieces.append(_gap(last, "") if space else "")
                return
            pieces.append(" " if word and after_word else _gap(last, mark))
            if string is not None:
                value = _decoded(string)
                spelt = string if value is None else json.dumps(value, ensure_ascii=False)[1:-1]
                pieces.append(f'"{spelt}{end}')
                if last in ("{", ",") and nesting and (at := nesting[-1]) is not None:
                    if end == '"':
                        self._objects[at].keys.append(value or "")
                    else:
                        self._objects[at] = self._objects[at]._replace(cut=value)
            else:
                pieces.append(Marker(mark) if mark in (OPENING, CLOSING) else word or mark)
            if mark in ("{", "["):
                nesting.append(len(self._objects) if mark == "{" else None)
                self._objects += [_Object([])] if mark == "{" else []
            elif mark in ("}", "]"):
                del nesting[-1:]
            last, after_word = word or mark or '"', bool(word)


def _split(text: str, form: ReplyForm, answer: str | None) -> tuple[str, str]:
    """The text that is matched as it is, and the JSON or the calls after it."""
    trimmed, tagged = text.lstrip(_SPACE), form.tool_format == HERMES.name
    if form.tools and tagged and not (answer or form.must_call):
        lead, opening, rest = text.partition(OPENING)
        return lead, opening + rest
    if answer == "json" or form.must_call:
        return "", trimmed
    if form.tools and tagged and trimmed.startswith(OPENING):
        return "", trimmed
    if form.tools and not tagged and not answer:
        return ("", trimmed) if trimmed.startswith("{") else (trimmed, "")
    return text, ""


def _gap(before: str, after: str | None) -> str:
    if before in (OPENING, CLOSING) or after == CLOSING:
        return "\n" if before != CLOSING or after == OPENING else ""
    return " " if before in (":", ",", ";") else ""


def _decoded(string: str) -> str | None:
    try:
        value: str = json.loads(f'"{string}"')
        value.encode()
    except ValueError:
        return None
    return value
