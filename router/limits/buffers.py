"""What both APIs share to keep a client's bytes from harming others: while a request arrives,
while it is parsed and open, and while its reply waits to be read."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from volery.router.limits.offload import Offload
from volery.router.limits.quotas import Quota
from volery.router.limits.sizes import NodeCount
from volery.router.limits.transfers import Transfers

MAX_UNFINISHED_BYTES = 256 << 20
MAX_UNREAD_BYTES = 512 << 20
MAX_HELD_BYTES = 1 << 30
SILENCE_S, WHOLE_REQUEST_S, UNREAD_S = 30.0, 300.0, 60.0

SMALL_BYTES = 32 << 10  # such a request is handled on the event loop, and only counted as open
_COPIES = 3  # of a request's text: as it came, as it was parsed, and as it goes to a worker

T = TypeVar("T")


class Buffers:
    def __init__(self, tenant_share: float) -> None:
        self.requests = Transfers(
            "unfinished requests", MAX_UNFINISHED_BYTES, SILENCE_S, WHOLE_REQUEST_S
        )
        self.replies = Transfers("unread replies", MAX_UNREAD_BYTES, UNREAD_S)
        self.held = Quota("bytes of large requests and replies", MAX_HELD_BYTES, tenant_share)
        self.offload = Offload("parsing", small=SMALL_BYTES, large=1 << 20, threads=2)

    async def parse(
        self,
        size: int,
        count: Callable[[NodeCount], object],
        parse: Callable[[NodeCount], T],
        tenant: str,
        lifetime: ExitStack,
    ) -> T:
        """Parse a request of `size` bytes, if `count` finds it within the limits. Its memory counts
        against the router's until `lifetime` closes. Raises InvalidRequest or Exhausted."""
        nodes = NodeCount()
        if size <= SMALL_BYTES:
            return parse(nodes)
        with self.held.holding(tenant, size):
            await self.offload.run(size, lambda: count(nodes))
        lifetime.enter_context(self.held.holding(tenant, _COPIES * size + nodes.parsed_bytes))
        return await self.offload.run(size, lambda: parse(nodes))
