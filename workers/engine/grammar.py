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
from volery.protos.schemas import ANY_OBJECT
from volery.protos.tokenizing import copy_tokenizer, encode
from volery.protos.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_REMEMBERED = 64
_TRIAL_TOKENS = 8
_ALLOWED = 200  # a token's byte in compute_logit_bias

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
        # llguidance marks a special token with the byte 0xFF, so no text may start with that.
        texts = [x if x[:1] != b"\xff" else b"" for x in vocabulary.pieces]
        self.tokens = [text or b"<|%d|>" % i for i, text in enumerate(texts)]
        self.special_token_ids = [i for i, text in enumerate(texts) if not text]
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
        # A short walk shows most grammars that have no answer, or would hold up the batch.
        trial = matcher.deep_copy()
        for _ in range(_TRIAL_TOKENS):
            if (token := trial.compute_logit_bias().rfind(_ALLOWED)) < 0 or trial.is_stopped():
                break
            trial.consume_token(token)
        return trial if trial.is_error() else matcher

    def _lark(self, params: SamplingParams, form: ReplyForm) -> str:
        # Free text must not open like a reasoning block, or the grammar would apply inside it.
        guard = f" & ~/\\s*{THINK}(?s:.*)/" * (form.reasoning == "allowed")
        answers = ["answer"] * bool(params.constraint)
        rules = _answer(params, guard) if answers else []
        if form.tools:
            rules += self._calls(form, None if answers or form.must_call else guard)
            answers.append("calls")
        thought = ""
        if form.reasoning != "none":
            opening = self._marker(THINK) if form.reasoning == "allowed" else ""
            thought = f"({opening} thought /\\n\\n?/?){'?' * bool(opening)}"
            rules += self._text_through("thought", END_THINK, "")
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])

    def _calls(self, form: ReplyForm, guard: str | None) -> list[str]:
        """With a `guard`, the reply may be text too."""
        opening, closing, key = form.call_format
        rules, bodies = [], []
        for number, (name, schema) in enumerate(form.tools):
            # Cut as JSON is: the lexer is greedy, and one long lexeme would shut a JSON answer out.
            first, value, second = (json.dumps(json.dumps(x)) for x in ("name", name, key))
            bodies.append(f'"{{" {first} /: ?/ {value} /, ?/ {second} /: ?/ arguments{number} "}}"')
            rules.append(f"arguments{number}: {_json(schema)}")
        rules.append(f"call: {' | '.join(bodies)}")
        if not opening and guard is None:
            return [*rules, "calls: call"]
        if not opening:
            return [*rules, "calls: call | PLAIN", rf"PLAIN: /[^{{\s](?s:.*)/{guard}"]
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


def _answer(params: SamplingParams, guard: str) -> list[str]:
    from llguidance import regex_to_lark

    if params.regex is not None:
        text = f"/{regex_to_lark(params.regex, 'd') or '(?:)'}/"
    elif params.choice:
        text = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choice)
    else:
        return [f"answer: {_json(str(params.json_schema or ANY_OBJECT))}"]
    return ["answer: ANSWER", f"ANSWER: ({text}){guard}"]


def _json(schema: str) -> str:
    return f"%json {json.dumps(json.loads(schema) | {'x-guidance': _JSON_OPTIONS})}"


def _without(marker: str) -> str:
    return f"/(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(marker)} /(?s:.*)/)"
