"""What drafts add to a step's time, as this worker measures it.

    seconds = a plain step + `entry` if there is any draft + a price for each draft token

A small step waits for the weights, so its first few tokens are *spare*, and have a lower price.

A plain step's time drifts with the batch, the contexts and the machine. So the prices are fitted to
the differences between neighbouring steps of one batch size, in which the drift cancels. Old steps
fade, and the fit then returns to what long prompts suggest, so a bad fit does not last.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_KEPT = 0.99  # of the fit's sums, at each step
_PRIOR_WEIGHTS = np.array([2.0, 8, 8])  # these two are for the entry, a spare token and another
_PRIOR_SHARES = np.array([0, 0.3, 1])  # of a prompt token's time
_SPARE_SHARE = 0.6  # of the tokens that a prompt would get done in a plain step's time
_REFIT_STEPS = 8


class Prices(NamedTuple):
    """In the tokens that the batch would otherwise decode in that time."""

    second: float
    entry: float
    spare_token: float
    other_token: float
    num_spare: int = 0

    def token(self, drafted: int) -> float:
        """Of one more, after so many."""
        return self.spare_token if drafted < self.num_spare else self.other_token


class _Step(NamedTuple):
    sequences: int
    drafted: int
    seconds: float


class DraftCosts:
    def __init__(self) -> None:
        self._last = _Step(0, 0, 0)
        self._plain_s = 0.0
        self._least_token_s = math.inf  # of any step, which is mostly one with a long prompt
        self._gram, self._moments = np.zeros((3, 3)), np.zeros(3)  # of the normal equations
        self._fitted_s = np.zeros(3)
        self._steps_unfitted = 0
        self._gained = self._spent = 1.0  # lately, in plain steps

    def note_step(self, tokens: int, seconds: float) -> None:
        self._least_token_s = min(self._least_token_s * 1.0001, seconds / tokens)

    def note_decoding(
        self, sequences: int, drafted: int, drawn: int, seconds: float, guessing_s: float
    ) -> None:
        """`guessing_s` is a draft model's time, which is not among the `seconds`."""
        last, self._last = self._last, _Step(sequences, drafted, seconds)
        self._plain_s = self._plain_s or seconds
        added_s = float(self._terms(drafted) @ self._fitted_s) if drafted else 0
        plain_s = max(seconds - added_s, seconds / (2 + drafted))
        if sequences != last.sequences:
            self._plain_s = plain_s
        else:
            self._plain_s += (min(plain_s, 2 * self._plain_s) - self._plain_s) / 4
            self._gained += (drawn / sequences - self._gained) / 32
            self._spent += ((seconds + guessing_s) / self._plain_s - self._spent) / 32
            if drafted != last.drafted:
                self._learn(
                    self._terms(drafted) - self._terms(last.drafted), seconds - last.seconds
                )
        self._steps_unfitted += 1
        if drafted or not last.sequences or self._steps_unfitted >= _REFIT_STEPS:
            self._fit()

    def prices(self, sequences: int) -> Prices | None:
        """None until a batch of about this size has been timed."""
        if not self._last.sequences / 2 <= sequences <= self._last.sequences * 2:
            return None
        speedup = max(self._gained / self._spent, 1)
        # A batch's steps go on for its slowest, so up to half of a quicker one's gain is not had.
        caution = 2.05 - 1 / sequences
        second = caution * speedup * max(sequences, self._last.sequences) / self._plain_s
        entry, spare, other = (second * self._fitted_s).tolist()
        return Prices(second, entry, spare, other, self._num_spare)

    @property
    def _prompt_token_s(self) -> float:
        return min(self._least_token_s, self._plain_s / 4)

    @property
    def _num_spare(self) -> int:
        return max(
            round(_SPARE_SHARE * self._plain_s / self._prompt_token_s) - self._last.sequences, 0
        )

    def _terms(self, drafted: int) -> NDArray[np.float64]:
        spare = min(drafted, self._num_spare)
        return np.array([bool(drafted), spare, drafted - spare], float)

    def _learn(self, terms: NDArray[np.float64], change_s: float) -> None:
        """A pause of the machine counts for little."""
        expected, most_error = float(terms @ self._fitted_s), self._plain_s / 2
        self._gram += np.outer(terms, terms)
        self._moments += terms * min(max(change_s, expected - most_error), expected + most_error)

    def _fit(self) -> None:
        """Ridge regression."""
        kept, self._steps_unfitted = _KEPT**self._steps_unfitted, 0
        self._gram, self._moments = kept * self._gram, kept * self._moments
        prior = _PRIOR_SHARES * self._prompt_token_s
        gram, moments = self._gram + np.diag(_PRIOR_WEIGHTS), self._moments + _PRIOR_WEIGHTS * prior
        if (fitted := np.linalg.solve(gram, moments))[0] < 0:
            fitted = np.array([0, *np.linalg.solve(gram[1:, 1:], moments[1:])])
        self._fitted_s = np.maximum(fitted, prior / 2)
