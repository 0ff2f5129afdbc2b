"""Runs the parts of one HTTP request side by side, each as a request of its own."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

from volery.router.accounts.billing import Batch, Caller
from volery.router.core import Router

T = TypeVar("T")


async def merged(
    router: Router,
    caller: Caller,
    batch: Batch,
    part: Callable[[int, Caller], AsyncGenerator[T, None]],
) -> AsyncGenerator[T, None]:
    """What each numbered part yields, as it comes. One that fails ends the others."""
    places, loop = router.places(caller), asyncio.get_running_loop()
    ready: asyncio.Queue[T | Exception | None] = asyncio.Queue(1)  # the rest merge as they wait
    feeders: list[asyncio.Task[None]] = []

    async def feed(number: int) -> None:
        try:
            own = caller._replace(number=number, batch=batch)
            async with places, aclosing(part(number, own)) as pieces:
                async for piece in pieces:
                    await ready.put(piece)
        except Exception as error:
            await ready.put(error)
        else:
            await ready.put(None)

    async def start() -> None:
        for number in range(batch.size):
            feeders.append(asyncio.create_task(feed(number)))
            if router.pace.must_pause():
                await asyncio.sleep(0)

    def cancel() -> None:
        """The newest go first, so that none is sent into the room that the others leave."""
        while feeders:
            feeders.pop().cancel()
            if router.pace.must_pause():
                loop.call_soon(cancel)
                return

    starting = asyncio.create_task(start())
    try:
        for _ in range(batch.size):
            while (piece := await ready.get()) is not None:
                if isinstance(piece, Exception):
                    raise piece
                yield piece
    finally:
        starting.cancel()
        cancel()
