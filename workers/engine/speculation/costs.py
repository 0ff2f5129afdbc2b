"""What drafts add to a step's time, as this worker measures it.

    seconds = a plain step + `entry` if there is any draft + `token` for each draft token

A plain step's time drifts with the batch, the contexts and the machine. So the other two are fitted
to the differences between neighbouring steps of one batch size, in which the drift cancels. Old
steps fade, and the fit then returns to what long prompts suggest, so a bad fit does not last.
"""

import math
from typing import NamedTuple

_KEPT = 0.99  # of the fit's sums, at each step
_TOKEN_PRIOR_WEIGHT, _ENTRY_PRIOR_WEIGHT = 8, 2
_MARGIN = 1.05  # a draft must gain more than the fit's usual error


class Prices(NamedTuple):
    """In the tokens that the batch would otherwise decode in that time."""

    second: float
    token: float
    entry: float


class _Step(NamedTuple):
    sequences: int
    drafted: int
    seconds: float


class DraftCosts:
    def __init__(self) -> None:
        self._last = _Step(0, 0, 0)
        self._plain_s = 0.0
        self._least_token_s = math.inf  # of any step, which is mostly one with a long prompt
        self._sums = [0.0] * 5  # of the normal equations
        self._gained = self._spent = 1.0  # lately, in plain steps

    def note_step(self, tokens: int, seconds: float) -> None:
        self._least_token_s = min(self._least_token_s * 1.0001, seconds / tokens)

    def note_decoding(
        self, sequences: int, drafted: int, drawn: int, seconds: float, guessing_s: float
    ) -> None:
        """`guessing_s` is a draft model's time, which is not among the `seconds`."""
        last, self._last = self._last, _Step(sequences, drafted, seconds)
        token_s, entry_s = self._fit()
        plain_s = max(
            seconds - drafted * token_s - bool(drafted) * entry_s, seconds / (2 + drafted)
        )
        if sequences != last.sequences:
            self._plain_s = plain_s
            return
        self._plain_s += (min(plain_s, 2 * self._plain_s) - self._plain_s) / 4
        tokens, entries = drafted - last.drafted, bool(drafted) - bool(last.drafted)
        expected, most_error = tokens * token_s + entries * entry_s, self._plain_s / 2
        change = min(max(seconds - last.seconds, expected - most_error), expected + most_error)
        terms = tokens**2, tokens * entries, entries**2, tokens * change, entries * change
        self._sums = [_KEPT * total + term for total, term in zip(self._sums, terms, strict=True)]
        self._gained += (drawn / sequences - self._gained) / 32
        self._spent += ((seconds + guessing_s) / self._plain_s - self._spent) / 32

    def prices(self, sequences: int) -> Prices | None:
        """None until a batch of about this size has been timed."""
        if not self._last.sequences / 2 <= sequences <= self._last.sequences * 2:
            return None
        speedup = max(self._gained / self._spent, 1)
        second = _MARGIN * speedup * max(sequences, self._last.sequences) / self._plain_s
        token_s, entry_s = self._fit()
        return Prices(second, second * token_s, second * entry_s)

    def _fit(self) -> tuple[float, float]:
        """Ridge regression, for a token's and the entry's seconds."""
        prior = min(self._least_token_s, self._plain_s / 4)
        tokens, mixed, entries, by_token, by_entry = self._sums
        tokens, entries = tokens + _TOKEN_PRIOR_WEIGHT, entries + _ENTRY_PRIOR_WEIGHT
        by_token += _TOKEN_PRIOR_WEIGHT * prior
        entry_s = max((tokens * by_entry - mixed * by_token) / (tokens * entries - mixed**2), 0)
        return max((by_token - mixed * entry_s) / tokens, prior / 2), entry_s
