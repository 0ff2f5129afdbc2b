"""Fills a template and tokenises it, giving the ids that the whole text would have.

Tokenising apart at a placeholder changes ids, so the text is cut only where the tokenizer itself
would cut. Only the template can write markers: until the last moment they are aliases that no
value can hold, and any marker's name found beside them is a user's text.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from volery.common.text.markers import TokenizerPair, encode
from volery.protos.api.errors import CONTEXT_OVERFLOW, InvalidRequest, SetupError
from volery.protos.api.sampling import check_token_ids
from volery.protos.pipeline import schema
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.schema import Placeholder
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.models.loader import Model
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Node

# Neighbouring strings are tokenised as one. A list of ids, even an empty one, parts them.
Piece = Text | Placeholder

_LAST_WORD_START = re.compile(r".*(?:(?<=\S)(?= \S)|(?<=\S\n)(?=\S))", re.DOTALL)
_CUT_CONTEXT = 32  # characters on each side of a cut that decide whether it is safe
_SPARE_TOKENS = 16  # where a long text is cut unread, only these few can come out otherwise
_CHARACTERS_READ = 64  # at least, for each token of the bound; ordinary text has about 4


class _Cut(NamedTuple):
    """How one request's prompts are truncated."""

    refs: list[str]  # the values that may be cut, in the order of the text
    max_tokens: int
    max_value_tokens: int  # of the last of those, or 0
    from_left: bool
    to_fit: bool  # if not, only `max_value_tokens` cuts


class TemplateNode(Node):
    def __init__(self, name: str, spec: PipelineSpec, node: schema.Template, model: Model) -> None:
        super().__init__(name, spec)
        self._node = node
        self._model = model
        self._list = next((ref for ref in node.refs() if self.is_list(ref)), None)
        self._pieces: list[Piece] = []
        for part in node.parts():
            self._pieces += [
                *(self._tokenizers.with_aliases(x) if isinstance(x, str) else x for x in part),
                [],
            ]
        if node.add_special_tokens and model.tokenizer is not None:
            self._wrap()

        self.max_tokens = node.max_tokens
        self.max_total_tokens = node.max_total_tokens or node.max_tokens * spec.types[name].bound
        before, _ = _split_at(self._pieces, node.refs())
        self.opening, fixed = self._encode(
            [before, _filled(self._pieces, dict.fromkeys(node.refs(), ""))]
        )
        if len(fixed) > node.max_tokens:
            raise SetupError(f"max_tokens: the fixed text alone is {len(fixed)} tokens")

    @cached_property
    def _tokenizers(self) -> TokenizerPair:
        chosen = (text for ref in self._node.refs() for text in self._choices(ref).values())
        return self._model.tokenizers.guarding("".join([*self._node.text, *chosen]))

    def sample(self, job: Job) -> None:
        """Give a job one or two short prompts that are within the bounds."""
        first = [*self.opening, 1, 2][: min(self.max_tokens, self.max_total_tokens)]
        two = self.spec.types[self.name].bound > 1 and len(first) < self.max_total_tokens
        job.give(self.name, [first, [*first[:-1], 3]][: 1 + two], self._list is not None)

    def prepare(self, job: Job) -> None:
        cut = self._cut(job)
        values = {ref: self._checked(ref, job, cut) for ref in self._node.refs()}
        single = {r: x[0] for r, x in values.items() if not self.is_list(r) and r not in cut.refs}
        pieces = _joined(_filled(self._pieces, single))
        count = len(values[self._list]) if self._list else 1
        if count > 1:
            pieces = self._part_shared_text(pieces)
        entries = [
            {ref: x[i if self.is_list(ref) else 0] for ref, x in values.items()}
            for i in range(count)
        ]
        prompts = self._encode(_filled(pieces, entry) for entry in entries)
        for i, prompt in enumerate(prompts):
            if len(prompt) > cut.max_tokens or 0 < cut.max_value_tokens < len(prompt):
                prompts[i] = self._truncated(pieces, entries[i], i, len(prompt), cut)
            elif not prompt:
                raise InvalidRequest(self._culprit(entries[i], i), "the prompt has no tokens")
        if (total := sum(map(len, prompts)) - (count - 1) * shared_length(prompts)) > (
            self.max_total_tokens
        ):
            raise InvalidRequest(
                self._list or self.name,
                f"the prompts of {self.name} come to {total} tokens; "
                f"the bound is {self.max_total_tokens} (max_total_tokens)",
            )
        job.give(self.name, prompts, self._list is not None)

    def _cut(self, job: Job) -> _Cut:
        most, value_most = self.setting(job, "truncate_to"), self.setting(job, "truncate_value_to")
        refs = [ref for ref in self._node.refs() if ref in self._node.truncate]
        return _Cut(
            refs if most else refs[-1:] * bool(value_most),
            min(most, self.max_tokens) if most > 0 else self.max_tokens,
            value_most if refs else 0,
            self.setting(job, "truncate_side") == "left",
            to_fit=bool(most),
        )

    def _choices(self, ref: str) -> dict[str, str]:
        return self.spec.inputs[ref].choices if ref in self.spec.inputs else {}

    def _checked(self, ref: str, job: Job, cut: _Cut) -> list[Text]:
        entries = list(job.entries(ref, self.is_list(ref)))
        if choices := self._choices(ref):
            return [self._tokenizers.with_aliases(choices[entries[0]])]
        for i, entry in enumerate(map(as_text, entries)):
            entries[i] = part = self._within_reach(entry, cut.from_left)
            if len(part) < len(entry) and ref not in cut.refs:
                raise self._too_long(self._label(ref, i), f"over {self.max_tokens}")
            if not isinstance(part, str):
                check_token_ids(self._label(ref, i), part, self._model.config.vocab_size)
        return entries

    def _within_reach(self, text: Text, from_left: bool) -> Text:
        """Enough of a long text to overfill a prompt, so that it is never tokenised whole.

        Some tokenizers drop white space, so no number of characters is sure to be enough. A text
        that gives almost no tokens counts as too long where the reading stops.
        """
        if not isinstance(text, str):
            return text[-self.max_tokens - 1 :] if from_left else text[: self.max_tokens + 1]
        size = self.max_tokens * self._tokenizers.longest_token
        while size < len(text):
            part = text[-size:] if from_left else text[:size]
            if size >= self.max_tokens * _CHARACTERS_READ:
                return part
            if len(encode(self._tokenizers.plain, [part])[0]) > self.max_tokens + _SPARE_TOKENS:
                return part
            size *= 4
        return text

    def _part_shared_text(self, pieces: list[Piece]) -> list[Piece]:
        """Part the text before the first placeholder at its last word, to tokenise it once."""
        before, after = _split_at(pieces, self._node.refs())
        text = before[-1] if before else None
        if not isinstance(text, str) or not (match := _LAST_WORD_START.match(text)):
            return pieces
        head, tail = text[: match.end()], text[match.end() :]
        left, right = (
            self._tokenizers.without_aliases(head)[-_CUT_CONTEXT:],
            self._tokenizers.without_aliases(tail)[:_CUT_CONTEXT],
        )
        marked = self._tokenizers.marked
        whole, *halves = marked.encode_batch([left + right, left, right], add_special_tokens=False)
        cut = len(halves[0].ids)
        same = whole.ids == halves[0].ids + halves[1].ids and 0 < cut < len(whole.ids)
        if not same or whole.word_ids[cut - 1] == whole.word_ids[cut]:
            return pieces  # what follows could merge with what comes before
        return [*before[:-1], head, [], tail, *after]

    def _truncated(
        self, pieces: list[Piece], entry: dict[str, Text], i: int, length: int, cut: _Cut
    ) -> list[int]:
        """Drop tokens of the values that may be cut. What lies around them stays whole."""
        if not cut.refs:
            raise self._too_long(self._culprit(entry, i), length, cut.max_tokens)
        parts: list[list[Piece]] = []
        for ref in cut.refs:
            before, (value, *pieces) = _split_at(pieces, [ref])
            parts += before, [*before, value]
        *encoded, tail = self._encode(_filled(part, entry) for part in [*parts, pieces])
        leads, throughs = [len(x) for x in encoded[::2]], encoded[1::2]
        if (room := cut.max_tokens - sum(leads) - len(tail)) < len(cut.refs):
            free = (x for x in entry if x not in cut.refs and not self._choices(x))
            others = {other: entry[other] for other in free} or entry
            needed = f"{cut.max_tokens - room}, before any of {cut.refs[-1]},"
            raise self._too_long(self._culprit(others, i), needed, cut.max_tokens)
        sizes = [max(len(x) - lead, 0) for x, lead in zip(throughs, leads, strict=True)]
        sizes[-1] = min(sizes[-1], cut.max_value_tokens or sizes[-1])
        if sum(sizes) > room and not cut.to_fit:
            raise self._too_long(self._culprit(entry, i), cut.max_tokens - room + sum(sizes))
        prompt = []
        for through, lead, size in zip(throughs, leads, _share(room, sizes), strict=True):
            start = max(len(through) - size, lead) if cut.from_left else lead
            prompt += through[:lead] + through[start : start + size]
        return prompt + tail

    def _encode(self, texts: Iterable[Sequence[Piece]]) -> list[list[int]]:
        """Tokenise in one batch, and each distinct string once."""
        runs = [_joined(pieces) for pieces in texts]
        strings = list({piece for run in runs for piece in run if isinstance(piece, str)})
        encoded = self._tokenizers.encode_aliased(strings) if strings else []
        known = dict(zip(strings, encoded, strict=True))
        prompts: list[list[int]] = [[] for _ in runs]
        for prompt, run in zip(prompts, runs, strict=True):
            for piece in run:
                assert not isinstance(piece, Placeholder)
                prompt += known[piece] if isinstance(piece, str) else piece
        return prompts

    def _wrap(self) -> None:
        """Add the tokens that the tokenizer puts around a text, unless the template has them."""
        pair = self._tokenizers
        probe = pair.marked.encode("a")
        text_at = [i for i, added in enumerate(probe.special_tokens_mask) if not added]
        leading, trailing = probe.ids[: text_at[0]], probe.ids[text_at[-1] + 1 :]
        if not self._node.text[0].startswith(pair.marked.decode(leading, False)):
            self._pieces.insert(0, leading)
        if not self._node.text[-1].endswith(pair.marked.decode(trailing, False)):
            self._pieces.append(trailing)

    def _too_long(self, culprit: str, length: object, bound: int = 0) -> InvalidRequest:
        bound = bound or self.max_tokens
        key = "max_tokens" if bound == self.max_tokens else "truncate_to"
        return InvalidRequest(
            culprit,
            f"makes the prompt of {self.name} {length} tokens long; "
            f"the bound is {bound} ({key}). {CONTEXT_OVERFLOW} {bound} tokens",
        )

    def _culprit(self, entry: dict[str, Text], i: int) -> str:
        return self._label(max(entry, key=lambda ref: len(entry[ref])), i) if entry else self.name

    def _label(self, ref: str, i: int) -> str:
        return f"{ref}[{i}]" if self.is_list(ref) else ref


def as_text(value: Any) -> Any:
    """A number is written in the fewest digits that tell it apart, and a whole one has no point."""
    return repr(value).removesuffix(".0") if isinstance(value, int | float) else value


def _share(room: int, sizes: list[int]) -> list[int]:
    """The tokens that one or two values keep. As in transformers, the longer is cut first."""
    if len(sizes) == 1:
        return [min(room, sizes[0])]
    shorter = min(*sizes, room // 2)
    kept = [shorter, min(max(sizes), room - shorter)]
    return kept if sizes[0] <= sizes[1] else kept[::-1]


def shared_length(prompts: list[list[int]]) -> int:
    """The longest common run of ids that leaves each prompt a token of its own."""
    if not prompts:
        return 0
    return min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)


def common_length(a: list[int], b: list[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _filled(pieces: Sequence[Piece], values: dict[str, Text]) -> list[Piece]:
    return [values.get(x.ref, x) if isinstance(x, Placeholder) else x for x in pieces]


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and joined and isinstance(joined[-1], str):
            joined[-1] += piece
        elif piece != "":
            joined.append(piece)
    return joined


def _split_at(pieces: list[Piece], refs: list[str]) -> tuple[list[Piece], list[Piece]]:
    """Before the first placeholder of these, and from it on."""
    places = (i for i, x in enumerate(pieces) if isinstance(x, Placeholder) and x.ref in refs)
    at = next(places, len(pieces))
    return pieces[:at], pieces[at:]
