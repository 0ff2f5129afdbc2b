"""Runs the parts of one HTTP request side by side, each as a request of its own."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

from volery.router.accounts.billing import Batch, Caller
from volery.router.core import Router
from volery.router.limits.tracebacks import to_keep

T = TypeVar("T")


async def merged(
    router: Router,
    caller: Caller,
    batch: Batch,
    part: Callable[[int, Caller], AsyncGenerator[T, None]],
) -> AsyncGenerator[T, None]:
    """What each numbered part yields, as it comes. One that fails ends the others."""
    places = router.places(caller)
    ready: asyncio.Queue[T | Exception | None] = asyncio.Queue(1)  # the rest merge as they wait
    feeders: list[asyncio.Task[None]] = []

    async def feed(number: int) -> None:
        try:
            own = caller._replace(number=number, batch=batch)
            async with places, aclosing(part(number, own)) as pieces:
                async for piece in pieces:
                    await ready.put(piece)
        except Exception as error:
            await ready.put(to_keep(error))
        else:
            await ready.put(None)

    async def start() -> None:
        for number in range(batch.size):
            await router.pace.step()
            feeders.append(asyncio.create_task(feed(number)))

    starting = asyncio.create_task(start())
    try:
        for _ in range(batch.size):
            while (piece := await ready.get()) is not None:
                if isinstance(piece, Exception):
                    raise piece
                yield piece
    finally:
        starting.cancel()
        router.pace.cancel(feeders)
