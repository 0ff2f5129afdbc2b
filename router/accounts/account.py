"""One tenant in one router: its caps, and what is spoken for of its balance. It has no clock."""

import math

from volery.protos.api.errors import OverCap
from volery.protos.wire.frames import TenantUse
from volery.router.accounts.pacing import Pacer
from volery.router.accounts.records import Tenant


class Account:
    """A bid is *open* until its round closes. Its payment is then *owed* until it is committed."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant  # as the ledger last had it
        self.running = self.open_bids = self.owed = 0
        self.elsewhere = TenantUse()  # at the other routers together
        self._untold_tokens = 0
        self._pacer = Pacer()
        self._tokens, self._tokens_at = 0.0, 0.0  # a leaky bucket

    def open_bid(self, bid: int | None, value: int | None, now: float) -> int:
        """The bid that is used: never more than the tenant could pay if all its bids fell due."""
        left = max(self.tenant.balance - self.owed - self.elsewhere.reserved, 0)
        if value is not None:
            bid = int(value * self._pacer.multiplier(self.tenant, left, self.open_bids, now))
        elif bid is None:
            bid = self.tenant.terms.default_bid
        bid = max(min(bid, left - self.open_bids), 0)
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

    def check_rate(self, now: float) -> None:
        """A request may overdraw the bucket, since its output is not known in advance."""
        self._fill(0, now)
        if 0 < (most := self.tenant.terms.tokens_per_minute) <= self._tokens:
            wait_s = math.floor(60 * (self._tokens - most) / most) + 1
            raise OverCap(f"the tenant is over its {most} tokens_per_minute", wait_s)

    def count_tokens(self, tokens: int, now: float) -> None:
        self._untold_tokens += tokens
        self._fill(tokens, now)

    def take_use(self) -> TenantUse:
        """What the other routers need to know."""
        terms, tokens, self._untold_tokens = self.tenant.terms, self._untold_tokens, 0
        return TenantUse(
            self.running if terms.max_running else 0,
            self.open_bids + self.owed,
            tokens if terms.tokens_per_minute else 0,
        )

    def note_use(self, before: TenantUse, use: TenantUse, now: float) -> None:
        """One of the other routers had told the first, and now tells the second."""
        self.elsewhere = TenantUse(
            self.elsewhere.running + use.running - before.running,
            self.elsewhere.reserved + use.reserved - before.reserved,
        )
        self._fill(use.tokens, now)

    def _fill(self, tokens: int, now: float) -> None:
        rate = self.tenant.terms.tokens_per_minute / 60
        left = max(self._tokens - rate * max(now - self._tokens_at, 0), 0)
        self._tokens, self._tokens_at = max(left + tokens, 0) if rate else 0, now
