"""Reaches each of a cluster's routers, which share their ports."""

import contextlib
from collections.abc import AsyncIterator, Callable

from volery.client import AsyncClient
from volery.protos.api.errors import SetupError

_TRIES = 32  # for each router


@contextlib.asynccontextmanager
async def one_for_each(connect: Callable[[], AsyncClient]) -> AsyncIterator[dict[str, AsyncClient]]:
    """A client for each router's id. The system gives each new connection to one at random."""
    async with contextlib.AsyncExitStack() as stack:
        clients: dict[str, AsyncClient] = {}
        tries, routers = 0, 1
        while len(clients) < routers:
            if (tries := tries + 1) > _TRIES * routers:
                raise SetupError(f"this address reaches {len(clients)} of the {routers} routers")
            status = await (client := await stack.enter_async_context(connect())).status()
            clients[status.router], routers = client, len(status.routers)
        yield clients
