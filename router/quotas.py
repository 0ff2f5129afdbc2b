"""Bounds on what the router holds outside the workers' queues, in all and for each tenant."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from volery.protos.errors import Exhausted

MAX_OPEN_REQUESTS = 65_536
MAX_UNTOKENISED_CHARACTERS = 128 << 20


class Quota:
    def __init__(self, what: str, most: int, tenant_share: float) -> None:
        self.total = 0
        self._what, self._most, self._share = what, most, tenant_share
        self._held: Counter[str] = Counter()

    @contextmanager
    def holding(self, tenant: str, amount: int) -> Iterator[None]:
        """Raises Exhausted. A tenant that holds nothing may go past its share."""
        if self.total + amount > self._most:
            raise Exhausted(f"the router is at its limit of {self._most:,} {self._what}")
        if (
            tenant
            and tenant in self._held
            and self._held[tenant] + amount > self._most * self._share
        ):
            raise Exhausted(f"the tenant has its share of the router's {self._what} (tenant_share)")
        self._add(tenant, amount)
        try:
            yield
        finally:
            self._add(tenant, -amount)

    def _add(self, tenant: str, amount: int) -> None:
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]
