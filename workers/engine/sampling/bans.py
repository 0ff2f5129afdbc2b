"""The tokens that a choice may not draw next: for `min_tokens`, and for `bad_words`.

A bad word is banned wherever whole tokens would spell it, with or without a space before it. So a
model cannot get round the ban by cutting the word in another way than the tokenizer does.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable

from volery.common.text.vocabulary import Vocabulary


class BadWords:
    """One request's."""

    def __init__(self, words: Iterable[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._words = sorted({space + x.lstrip().encode() for x in words for space in (b"", b" ")})
        self.whole_tokens = self.completing(b"")

    def begun(self, prefixes: Iterable[bytes], token_id: int) -> set[bytes]:
        """The starts of words that the latest tokens spell, after one more."""
        piece = self._vocabulary.spelling(token_id)
        longer = (prefix + piece for prefix in (b"", *prefixes))
        return {prefix for prefix in longer if prefix and self._starting_with(prefix)}

    def completing(self, prefix: bytes) -> list[int]:
        rests = (word[len(prefix) :] for word in self._starting_with(prefix))
        return [x for rest in rests for x in self._vocabulary.ids_by_spelling.get(rest, ())]

    def _starting_with(self, prefix: bytes) -> list[bytes]:
        words, after = self._words, prefix + b"\xff"  # which UTF-8 never has
        return words[bisect_left(words, prefix) : bisect_left(words, after)]


class Bans:
    """One choice's."""

    def __init__(self, min_tokens: int, stop_ids: Collection[int], words: BadWords) -> None:
        self._tokens_due, self._stop_ids, self._words = min_tokens, stop_ids, words
        self._begun: set[bytes] = set()

    @property
    def may_stop(self) -> bool:
        """Whether the next token may end the choice."""
        return self._tokens_due <= 0

    def record(self, token_id: int) -> None:
        self._tokens_due -= 1
        self._begun = self._words.begun(self._begun, token_id)

    def token_ids(self) -> list[int]:
        endings = (x for prefix in self._begun for x in self._words.completing(prefix))
        return [*self._words.whole_tokens, *endings, *(() if self.may_stop else self._stop_ids)]
