"""The tokens that a choice may not draw next: for `min_tokens`, and for `bad_words`.

A bad word is banned wherever whole tokens would spell it, with or without a space before it: as the
tokenizer cuts it, and in any other way. A token that has more than the word, such as a longer word,
is not banned.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from volery.common.text.vocabulary import Vocabulary

_CACHED_PREFIXES = 1024

TokenIds = NDArray[np.int64]


class BadWords:
    """One request's."""

    def __init__(self, words: Iterable[str], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._words = sorted({space + x.lstrip().encode() for x in words for space in (b"", b" ")})
        self._completing: dict[bytes, TokenIds] = {}

    def begun(self, prefixes: Iterable[bytes], token_id: int) -> set[bytes]:
        """The starts of words that the latest tokens spell, after one more. One is always empty."""
        piece = self._vocabulary.spelling(token_id)
        longer = (prefix + piece for prefix in prefixes)
        return {b"", *(prefix for prefix in longer if self._starting_with(prefix))}

    def completing(self, prefix: bytes) -> TokenIds:
        if (found := self._completing.get(prefix)) is None:
            if len(self._completing) == _CACHED_PREFIXES:
                self._completing.clear()
            rests = (self._words[i][len(prefix) :] for i in self._starting_with(prefix))
            ids = (x for rest in rests for x in self._vocabulary.ids_by_spelling.get(rest, ()))
            found = self._completing[prefix] = np.fromiter(ids, np.int64)
        return found

    def _starting_with(self, prefix: bytes) -> range:
        after = prefix + b"\xff"  # which UTF-8 never has
        return range(bisect_left(self._words, prefix), bisect_left(self._words, after))


class Bans:
    """One choice's."""

    def __init__(self, min_tokens: int, stop_ids: Collection[int], words: BadWords) -> None:
        self._tokens_due, self._words = min_tokens, words
        self._stop_ids = np.fromiter(stop_ids, np.int64)
        self._begun = {b""}

    @property
    def may_stop(self) -> bool:
        """Whether the next token may end the choice."""
        return self._tokens_due <= 0

    def record(self, token_id: int) -> None:
        self._tokens_due -= 1
        self._begun = self._words.begun(self._begun, token_id)

    def token_ids(self) -> TokenIds:
        endings = list(map(self._words.completing, self._begun))
        return np.concatenate(endings if self.may_stop else [*endings, self._stop_ids])
