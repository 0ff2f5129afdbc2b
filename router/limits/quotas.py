"""Bounds on what the router holds outside the workers' queues, in all and for each tenant."""

from collections import Counter
from contextlib import ExitStack

from volery.protos.api.errors import Exhausted

MAX_OPEN_REQUESTS = 65_536
MAX_UNTOKENISED_CHARACTERS = 128 << 20


class Quota:
    def __init__(self, what: str, most: int, tenant_share: float) -> None:
        self.total = 0
        self._what, self.most, self._share = what, most, tenant_share
        self._held: Counter[str] = Counter()

    def holding(self, tenant: str, amount: int) -> ExitStack:
        """Until the result is closed. Raises Exhausted."""
        self.check(tenant, amount)
        return self.keep(tenant, amount)

    def check(self, tenant: str, amount: int) -> None:
        """Raises Exhausted. A tenant that holds nothing may go past its share."""
        if self.total + amount > self.most:
            raise Exhausted(f"the router is at its limit of {self.most:,} {self._what}")
        held = self._held[tenant] if tenant else 0
        if held and held + amount > self.most * self._share:
            raise Exhausted(f"the tenant has its share of the router's {self._what} (tenant_share)")

    def keep(self, tenant: str, amount: int) -> ExitStack:
        """As `holding`, for what exists already and cannot be refused."""
        self._add(tenant, amount)
        (release := ExitStack()).callback(self._add, tenant, -amount)
        return release

    def _add(self, tenant: str, amount: int) -> None:
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]
