"""The autobidder: dual pacing, after Balseiro and Gur. A bid is its value times one multiplier."""

import math

from volery.router.accounts.records import Tenant


class Pacer:
    """The *lead* is how far spending has run ahead of spreading what is left evenly over the rest
    of the period. The multiplier is 1 with no lead, and falls by a factor e for each STEP of it.

    Spending is read off the balance, so that another router's counts too. Open bids count in part,
    or a burst would bid its full values before the first payment could be seen.
    """

    STEP = 0.02  # of the budget
    MOST_LAG = 0.1  # of the budget: what a quiet spell saves up for a burst
    MOST_LEAD = 0.2  # so that a balance which the operator has cut is soon paced anew
    OPEN_WEIGHT = 0.25

    def __init__(self) -> None:
        self._period_end = self._then = self._lead = 0.0
        self._left = 0

    def multiplier(self, tenant: Tenant, left: int, open_bids: int, now: float) -> float:
        """`left` is the balance, less the payments that are not yet committed."""
        if not (budget := tenant.terms.budget):
            return 1
        if self._period_end != tenant.period_end:  # a new period, or a new router
            self._period_end, self._then, self._lead = tenant.period_end, tenant.period_start, 0
            self._left = budget
        passed = (now - self._then) / max(self._period_end - self._then, 1e-9)
        due = self._left * min(max(passed, 0), 1)
        lead = self._lead + self._left - left - due
        self._lead = min(max(lead, -self.MOST_LAG * budget), self.MOST_LEAD * budget)
        self._then, self._left = now, left
        return math.exp(-max(self._lead + self.OPEN_WEIGHT * open_bids, 0) / (self.STEP * budget))
