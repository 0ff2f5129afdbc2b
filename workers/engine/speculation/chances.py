"""Guesses, and how often each kind of them has been right."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

_KEPT = 0.98  # of a kind's record, at each new outcome
_PRIOR_WEIGHT = 4  # in outcomes


class Evidence(NamedTuple):
    """Why a token was guessed. Guesses with equal evidence share one record."""

    kind: Hashable
    prior: float


class Guess(NamedTuple):
    token_id: int
    evidence: Evidence


class Chances:
    def __init__(self) -> None:
        self._records: dict[Evidence, tuple[float, float]] = {}  # right, and tried

    def of(self, evidence: Evidence) -> float:
        right, tried = self._records.get(evidence, (0, 0))
        return (right + _PRIOR_WEIGHT * evidence.prior) / (tried + _PRIOR_WEIGHT)

    def along(self, guesses: Iterable[Guess]) -> Iterator[float]:
        """For each guess, that it and all before it are right."""
        chance = 1.0
        for guess in guesses:
            yield (chance := chance * self.of(guess.evidence))

    def note(self, evidence: Evidence, was_right: bool) -> None:
        right, tried = self._records.get(evidence, (0, 0))
        self._records[evidence] = _KEPT * right + was_right, _KEPT * tried + 1

    def check(self, guesses: Iterable[Guess], token_ids: Iterable[int]) -> None:
        """Guesses that were never drafted are checked too, so learning costs no step."""
        for guess, token_id in zip(guesses, token_ids, strict=False):
            self.note(guess.evidence, guess.token_id == token_id)
            if guess.token_id != token_id:
                return
