"""Fills a template and tokenises it, giving the ids that the whole text would have.

Tokenising apart at a placeholder changes ids, so the text is cut only where the tokenizer itself
would cut. Only the template can write markers: until the last moment they are aliases that no
value can hold, and any marker's name found beside them is a user's text.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from volery.common.text.markers import TokenizerPair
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
        return self._model.tokenizers.guarding("".join(self._node.text))

    def sample(self, job: Job) -> None:
        """Give a job one or two short prompts that are within the bounds."""
        first = [*self.opening, 1, 2][: min(self.max_tokens, self.max_total_tokens)]
        two = self.spec.types[self.name].bound > 1 and len(first) < self.max_total_tokens
        job.give(self.name, [first, [*first[:-1], 3]][: 1 + two], self._list is not None)

    def prepare(self, job: Job) -> None:
        values = {ref: self._checked(ref, job) for ref in self._node.refs()}
        cut_later = self._node.truncate
        single = {r: x[0] for r, x in values.items() if not self.is_list(r) and r != cut_later}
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
            if len(prompt) > self.max_tokens:
                prompts[i] = self._truncated(pieces, entries[i], i, len(prompt))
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

    def _checked(self, ref: str, job: Job) -> list[Text]:
        """Text that even the longest tokens could not make fit is never tokenised whole."""
        entries = list(job.entries(ref, self.is_list(ref)))
        for i, entry in enumerate(entries):
            most = self.max_tokens
            if isinstance(entry, str):
                most *= self._tokenizers.longest_token
            if len(entry) > most and ref != self._node.truncate:
                raise self._too_long(self._label(ref, i), f"over {self.max_tokens}")
            entries[i] = entry = entry[: most + 1]
            if not isinstance(entry, str):
                check_token_ids(self._label(ref, i), entry, self._model.config.vocab_size)
        return entries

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
        self, pieces: list[Piece], entry: dict[str, Text], i: int, length: int
    ) -> list[int]:
        """Drop the last tokens of the one value that may be cut. What follows it stays whole."""
        if (ref := self._node.truncate) is None:
            raise self._too_long(self._culprit(entry, i), length)
        before, (value, *after) = _split_at(pieces, [ref])
        parts = before, [*before, value], after
        lead, through, tail = self._encode(_filled(part, entry) for part in parts)
        if len(lead) + len(tail) >= self.max_tokens:
            others = {other: x for other, x in entry.items() if other != ref} or entry
            needed = f"{len(lead) + len(tail)}, before any of {ref},"
            raise self._too_long(self._culprit(others, i), needed)
        return through[: self.max_tokens - len(tail)] + tail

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

    def _too_long(self, culprit: str, length: object) -> InvalidRequest:
        return InvalidRequest(
            culprit,
            f"makes the prompt of {self.name} {length} tokens long; "
            f"the bound is {self.max_tokens} (max_tokens). "
            f"{CONTEXT_OVERFLOW} {self.max_tokens} tokens",
        )

    def _culprit(self, entry: dict[str, Text], i: int) -> str:
        return self._label(max(entry, key=lambda ref: len(entry[ref])), i) if entry else self.name

    def _label(self, ref: str, i: int) -> str:
        return f"{ref}[{i}]" if self.is_list(ref) else ref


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
