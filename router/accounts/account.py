"""One tenant in one router: its caps, and what is spoken for of its balance. It has no clock."""

import math

from volery.protos.api.errors import InvalidRequest, OverCap, UsedUp
from volery.protos.api.money import MICRO, MOST_MICRO
from volery.protos.wire.frames import TenantUse
from volery.router.accounts.pacing import Pacer
from volery.router.accounts.records import Tenant, Usage

_RENEWAL_S = 2  # by so long after a period's end, every router knows of the next
_NOTHING = Usage()
_TOO_MANY = "for all of the request's prompts; send fewer at once, or a lower max_tokens"


class LeakyBucket:
    def __init__(self) -> None:
        self.level = self._then = 0.0
        self.untold = 0  # to the other routers

    def fill(self, amount: int, per_minute: int, now: float) -> float:
        """Returns the level."""
        left = max(self.level - per_minute / 60 * max(now - self._then, 0), 0)
        self.level, self._then = max(left + amount, 0) if per_minute else 0, now
        return self.level

    def count(self, amount: int, per_minute: int, now: float) -> None:
        self.untold += amount if per_minute else 0
        self.fill(amount, per_minute, now)

    def take_untold(self) -> int:
        untold, self.untold = self.untold, 0
        return untold


class Account:
    """A bid is *open* until its round closes. Its payment is then *owed* until it is committed.

    The tokens that a request is expected to use, and their cost, are *held* until it ends. Those
    that it did use are then *unwritten* until the ledger has them.
    """

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant  # as the ledger last had it
        self.running = self.open_bids = self.owed = 0
        self.held_tokens = self.held_cost = self.unwritten_tokens = self.unwritten_cost = 0
        self.elsewhere = TenantUse()  # at the other routers together
        self._pacer = Pacer()
        self._tokens, self._requests = LeakyBucket(), LeakyBucket()

    def open_bid(self, bid: int | None, value: int | None, now: float) -> int:
        """The bid that is used: never more than the tenant could pay if all its bids fell due."""
        left = max(self._credit_left // MICRO - self.elsewhere.reserved, 0)
        if value is not None:
            bid = int(value * self._pacer.multiplier(self.tenant, left, self.open_bids, now))
        elif bid is None:
            bid = self.tenant.terms.default_bid
        bid = max(min(bid, left - self.open_bids - _as_micro(self._credit_held)), 0)
        self.open_bids += bid
        return bid

    def close_bid(self, bid: int, payment: int) -> None:
        self.open_bids -= bid
        self.owed += payment

    def set_balance(self, balance: int) -> None:
        self.tenant = self.tenant._replace(balance=balance)

    @property
    def is_at_most_running(self) -> bool:
        return 0 < self.tenant.terms.max_running <= self.running + self.elsewhere.running

    def check_running(self) -> None:
        if self.is_at_most_running:
            most = self.tenant.terms.max_running
            raise OverCap(f"the tenant has {most} requests open, which is its max_running")

    def check_caps(self, now: float, *, is_priced: bool = False, rest: Usage = _NOTHING) -> None:
        """A request may overdraw each, since its output is not known in advance. But the quota and
        the credit must cover the `rest` of its batch. Of several refusals it raises the one with
        the longest wait."""
        refusals = [
            self._over_token_rate(now),
            self._over_request_rate(now),
            self._over_quota(now, rest.tokens),
            self._out_of_credit(now, rest.cost) if is_priced else None,
        ]
        if any(refusals):
            raise max(filter(None, refusals), key=lambda x: x.retry_after_s or math.inf)

    def count_request(self, now: float, count: int = 1) -> None:
        self._requests.count(count, self.tenant.terms.requests_per_minute, now)

    def count_tokens(self, tokens: int, now: float) -> None:
        self._tokens.count(tokens, self.tenant.terms.tokens_per_minute, now)

    def take_use(self) -> TenantUse:
        """What the other routers need to know."""
        terms = self.tenant.terms
        return TenantUse(
            running=self.running if terms.max_running else 0,
            reserved=self.open_bids + self.owed,
            tokens=self._tokens.take_untold(),
            requests=self._requests.take_untold(),
            held_tokens=self.held_tokens if terms.quota else 0,
            held_cost=_as_micro(self.held_cost),
            unwritten_tokens=self.unwritten_tokens if terms.quota else 0,
            unwritten_cost=_as_micro(self.unwritten_cost),
        )

    def note_use(self, before: TenantUse, use: TenantUse, now: float) -> None:
        """One of the other routers had told the first, and now tells the second."""
        changes = zip(self.elsewhere, before, use, strict=True)
        self.elsewhere = TenantUse._make(total - old + new for total, old, new in changes)
        self._tokens.fill(use.tokens, self.tenant.terms.tokens_per_minute, now)
        self._requests.fill(use.requests, self.tenant.terms.requests_per_minute, now)

    @property
    def _credit_left(self) -> int:
        """In pico-credits. It is negative if the tenant is in debt."""
        left = self.tenant.balance - self.owed - self.elsewhere.unwritten_cost
        return left * MICRO - self.tenant.unpaid - self.unwritten_cost

    @property
    def _credit_held(self) -> int:
        return self.held_cost + self.elsewhere.held_cost * MICRO

    def _over_token_rate(self, now: float) -> OverCap | None:
        most = self.tenant.terms.tokens_per_minute
        if most and (excess := self._tokens.fill(0, most, now) - most) >= 0:
            wait_s = math.floor(60 * excess / most) + 1
            return OverCap(f"the tenant is over its {most} tokens_per_minute", wait_s)
        return None

    def _over_request_rate(self, now: float) -> OverCap | None:
        most = self.tenant.terms.requests_per_minute
        if most and (excess := self._requests.fill(0, most, now) + 1 - most) > 0:
            wait_s = math.ceil(60 * excess / most)
            return OverCap(f"the tenant is at its {most} requests_per_minute", wait_s)
        return None

    def _over_quota(self, now: float, rest: int) -> OverCap | None:
        if not (quota := self.tenant.terms.quota):
            return None
        if rest >= quota:
            cause = f"the tenant's whole quota of {quota} tokens is too little {_TOO_MANY}"
            raise InvalidRequest("prompt", cause)
        used = self.tenant.used_tokens + self.unwritten_tokens + self.elsewhere.unwritten_tokens
        if used >= quota:
            cause = f"the tenant has used its quota of {quota} tokens for this period"
            return UsedUp(cause, self._until_renewal(now))
        if used + rest >= quota:
            cause = f"the tenant has too little of its quota left {_TOO_MANY}"
            return UsedUp(cause, self._until_renewal(now))
        if used + rest + self.held_tokens + self.elsewhere.held_tokens >= quota:
            return OverCap("the rest of the tenant's quota is held for its open requests")
        return None

    def _out_of_credit(self, now: float, rest: int) -> OverCap | None:
        if (left := self._credit_left) - rest > self._credit_held:
            return None
        if left > rest:
            return OverCap("the rest of the tenant's credit is held for its open requests")
        if left > 0:
            wait_s = self._until_renewal(now) if rest < self.tenant.terms.budget * MICRO else 0
            return UsedUp(f"the tenant has too little credit left {_TOO_MANY}", wait_s)
        if not (budget := self.tenant.terms.budget):
            return UsedUp("the tenant has no credit left for tokens, and no budget to renew it", 0)
        swallowed = -left // (budget * MICRO)  # whole budgets, by its debt
        wait_s = self._until_renewal(now) + swallowed * self.tenant.terms.period_s
        return UsedUp("the tenant has spent its budget for this period", wait_s)

    def _until_renewal(self, now: float) -> int:
        return math.ceil(max(self.tenant.period_end - now, 0)) + _RENEWAL_S


def _as_micro(pico: int) -> int:
    """Rounded up, and no more than a frame can carry."""
    return min(math.ceil(pico / MICRO), MOST_MICRO)
