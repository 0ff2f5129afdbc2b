"""Structured output. A request's constraints become one Lark grammar, which llguidance follows.

The reasoning block and tool calls are part of that grammar, so a choice's whole state follows from
its tokens.
"""

import json
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from volery.protos.errors import InvalidRequest
from volery.protos.frames import Request
from volery.protos.replies import END_THINK, THINK, ReplyForm
from volery.protos.sampling import SamplingParams
from volery.protos.tokenizing import copy_tokenizer, encode
from volery.protos.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_REMEMBERED = 64

# With free white space, a model that is at a loss writes it without end. These also replace any
# options in the schema itself, which could let through an answer that does not validate.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def is_constrained(request: Request) -> bool:
    return bool(request.params.constraint or (request.form and request.form.tools))


class _Speller:
    """The vocabulary as llguidance takes it. It spells the text that a grammar forces.

    llguidance's own reader would spell a special token's name as that token, which adds no text.
    """

    def __init__(self, vocabulary: Vocabulary, eos_id: int) -> None:
        self.eos_token_id, self.bos_token_id = eos_id, None
        self.tokens = list(map(vocabulary.spelling, range(len(vocabulary.pieces))))
        self.special_token_ids = [i for i, piece in enumerate(vocabulary.pieces) if not piece]
        self._pieces = vocabulary.pieces
        self._ids = {piece: i for i, piece in enumerate(vocabulary.pieces) if piece}
        self._longest = max(map(len, self._ids))
        self._plain = copy_tokenizer(vocabulary.tokenizer_json, plain=True)

    def __call__(self, text: bytes) -> list[int]:
        """The tokenizer's way, unless that changes the text, as by a space in front."""
        (ids,) = encode(self._plain, [text.decode()])
        if b"".join([self._pieces[i] for i in ids if i < len(self._pieces)]) == text:
            return ids
        ids, at = [], 0
        while at < len(text):
            pieces = (text[at : at + length] for length in range(self._longest, 0, -1))
            ids.append(self._ids[piece := next(x for x in pieces if x in self._ids)])
            at += len(piece)
        return ids


class Grammars:
    """Any thread may compile, and llguidance lets go of the GIL meanwhile."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._vocabulary, self._eos_ids = vocabulary, sorted(eos_ids)
        self._marker_ids = {text.decode(): i for i, text in vocabulary.special_markers.items()}
        self._compiled = lru_cache(_REMEMBERED)(self._compile)

    @cached_property
    def tokenizer(self) -> "LLTokenizer | None":
        """Making it holds the GIL for up to a second, so a worker does so before it serves."""
        if not (self._vocabulary.tokenizer_json and self._eos_ids):
            return None
        from llguidance import LLTokenizer, TokenizerWrapper

        speller = _Speller(self._vocabulary, self._eos_ids[0])
        return LLTokenizer(TokenizerWrapper(speller), eos_token=self._eos_ids)

    def matcher(self, request: Request) -> "LLMatcher":
        """At the grammar's start; copy it before use. Raises InvalidRequest."""
        form = request.form or ReplyForm()
        field = " or ".join(filter(None, ["tools" * bool(form.tools), request.params.constraint]))
        if not self.tokenizer:
            raise InvalidRequest(field, "needs a model with a tokenizer and an end-of-text token")
        if request.params.ignore_eos:
            raise InvalidRequest("ignore_eos", f"cannot be combined with {field}")
        matcher = self._compiled(self._lark(request.params, form))
        if matcher.is_error():
            problem = [x for x in matcher.get_error().splitlines() if not x.strip()[:1].isdigit()]
            raise InvalidRequest(field, f"cannot be enforced: {' '.join(problem)[:300]}")
        return matcher

    def _compile(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        assert self.tokenizer
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the dearest, and shows a grammar with no answer
        return matcher

    def _lark(self, params: SamplingParams, form: ReplyForm) -> str:
        answers = [] if form.must_call or not params.constraint else ["answer"]
        rules = [f"answer: {_answer(params)}"] * len(answers)
        if form.tools:
            rules += self._calls(form, with_text=not answers and not form.must_call)
            answers.append("calls")
        thought = ""
        if form.reasoning != "none":
            opening = self._marker(THINK) if form.reasoning == "allowed" else ""
            thought = f"({opening} thought /\\n\\n?/?){'?' * bool(opening)}"
            rules += self._text_through("thought", END_THINK)
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    def _calls(self, form: ReplyForm, with_text: bool) -> list[str]:
        opening, closing, key = form.call_format
        rules, bodies = [], []
        for number, (name, schema) in enumerate(form.tools):
            head = f'{{"name": {json.dumps(name)}, "{key}": '
            rules.append(f"arguments{number}: {_json(schema)}")
            bodies.append(f'{json.dumps(head)} arguments{number} "}}"')
        rules.append(f"call: {' | '.join(bodies)}")
        if not opening:
            return [*rules, "calls: call" + r" | /[^{\s](?s:.*)/" * with_text]
        rules.append(f'rest: "\\n" call "\\n" {self._marker(closing)}')
        more = f'("\\n" {self._marker(opening)} rest)*' * form.many_calls
        if not with_text:
            return [*rules, f"calls: {self._marker(opening)} rest {more}"]
        rules += [*self._text_through("lead", opening), f"PLAIN: {_without(opening)}"]
        return [*rules, f"calls: PLAIN | lead rest {more}"]

    def _text_through(self, rule: str, marker: str) -> list[str]:
        if marker not in self._marker_ids:
            return [f"{rule}[lazy]: /(?s:.*)/ {json.dumps(marker)}"]
        text = rule.upper()
        return [f"{rule}: {text}? {self._marker(marker)}", f"{text}: {_without(marker)}"]

    def _marker(self, marker: str) -> str:
        token = self._marker_ids.get(marker)
        return json.dumps(marker) if token is None else f"<[{token}]>"


def _answer(params: SamplingParams) -> str:
    from llguidance import regex_to_lark

    if params.regex is not None:
        return f"/{regex_to_lark(params.regex, 'd') or '(?:)'}/"
    if params.choice:
        return " | ".join(json.dumps(text, ensure_ascii=False) for text in params.choice)
    return _json(str(params.json_schema or '{"type": "object"}'))


def _json(schema: str) -> str:
    return f"%json {json.dumps(json.loads(schema) | {'x-guidance': _JSON_OPTIONS})}"


def _without(marker: str) -> str:
    return f"/(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(marker)} /(?s:.*)/)"
