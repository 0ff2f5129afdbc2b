"""Guesses that a choice goes on as it did where its last tokens occurred before: in its prompt, in
its answer so far, or in its tenant's earlier answers (after Suffix Decoding, arXiv 2411.04975).

Tokens are kept as the characters of a string. That needs no index, which would take longer to build
for a long prompt than all its searches do.
"""

from array import array
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from volery.workers.engine.speculation.chances import Evidence, Guess

LONGEST_MATCH = 32
MOST_TOKENS_EACH, MOST_TOKENS = 1 << 17, 1 << 22  # of one tenant's answers, and of all
_LEAST_TOKENS_EACH = 256  # that a tenant counts as, so that their number is bounded too
_BREAK = "\U0010ffff"  # follows each answer; it is no token's id
MOST_VOCABULARY = ord(_BREAK)


def _evidence(length: int, sampled: bool) -> Evidence:
    level = length if length < 4 else 1 << length.bit_length() - 1
    return Evidence(("suffix", level, sampled), 1 / (1 + 4 / level**1.5) if level else 0)


_EVIDENCE = [[_evidence(n, sampled) for n in range(LONGEST_MATCH + 1)] for sampled in (False, True)]


def _text(token_ids: "array[int]") -> str:
    return token_ids.tobytes().decode("utf-32-le", "surrogatepass")


class Answers:
    """Each owner's latest answers. Nobody's speed may tell of another's."""

    def __init__(self) -> None:
        self._texts: OrderedDict[Hashable, str] = OrderedDict()  # the last to answer is last
        self._size = 0

    def of(self, owner: Hashable) -> str:
        return self._texts.get(owner, "")

    def add(self, owner: Hashable, token_ids: "array[int]") -> None:
        text = self._take(owner) + _text(token_ids) + _BREAK
        self._texts[owner] = text = text[-MOST_TOKENS_EACH:]
        self._size += max(len(text), _LEAST_TOKENS_EACH)
        while self._size > MOST_TOKENS:
            self._take(next(iter(self._texts)))

    def _take(self, owner: Hashable) -> str:
        if text := self._texts.pop(owner, ""):
            self._size -= max(len(text), _LEAST_TOKENS_EACH)
        return text


class _Match(NamedTuple):
    in_answers: bool = False
    end: int = 0
    length: int = 0


class SuffixMatcher:
    """One choice's. While a match goes on being right, it is followed with no search."""

    def __init__(self, sampled: bool) -> None:
        self._evidence = _EVIDENCE[sampled]
        self._own = ""
        self._match = _Match()

    def guess(self, token_ids: "array[int]", answers: str, count: int) -> list[Guess]:
        """`token_ids` are all that the choice has, and only ever grow."""
        self._own += (new := _text(token_ids[len(self._own) :]))
        in_answers, end, length = self._match
        end, length = end + len(new), min(length + len(new), LONGEST_MATCH)
        text = answers if in_answers else self._own
        if self._match.length < 4 or not text.endswith(self._own[-length:], 0, end):
            own = _longest_match(self._own, self._own[-LONGEST_MATCH:], 0)
            theirs = _longest_match(answers, self._own[-LONGEST_MATCH:], own[1])
            in_answers = bool(theirs[1])
            text, (end, length) = (answers, theirs) if in_answers else (self._own, own)
        self._match = _Match(in_answers, end, length)
        following = text[end : end + count].partition(_BREAK)[0] if length else ""
        return [
            Guess(ord(token), self._evidence[min(length + i, LONGEST_MATCH)])
            for i, token in enumerate(following)
        ]


def _longest_match(text: str, tail: str, to_beat: int) -> tuple[int, int]:
    """The end and the length of the last, longest end of `tail` that something follows in `text`.
    It is one pass backwards, since each search starts where the one before has ended."""
    best, length, before = (0, 0), to_beat, len(text) - 1
    while length < len(tail) and (start := text.rfind(tail[-length - 1 :], 0, before)) >= 0:
        end = start + (length := length + 1)
        while length < min(len(tail), end) and text[end - length - 1] == tail[-length - 1]:
            length += 1
        best, before = (end, length), end - 1
    return best
