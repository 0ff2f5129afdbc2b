"""Runs the parts of one HTTP request side by side, each as a request of its own."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TypeVar

from volery.router.accounts.tab import Offer
from volery.router.core import Router

T = TypeVar("T")


async def merged(
    router: Router, offer: Offer, count: int, part: Callable[[int, Offer], AsyncGenerator[T, None]]
) -> AsyncGenerator[T, None]:
    """What each numbered part yields, as it comes. One that fails ends the others, unpaid."""
    places, failed = router.places(offer), asyncio.Event()
    ready: asyncio.Queue[T | Exception | None] = asyncio.Queue(1)  # the rest merge as they wait

    async def feed(number: int) -> None:
        try:
            async with places, aclosing(part(number, offer.part(number, failed))) as pieces:
                async for piece in pieces:
                    await ready.put(piece)
        except Exception as error:
            await ready.put(error)
        else:
            await ready.put(None)

    feeders = [asyncio.create_task(feed(number)) for number in range(count)]
    try:
        for _ in feeders:
            while (piece := await ready.get()) is not None:
                if isinstance(piece, Exception):
                    failed.set()
                    raise piece
                yield piece
    finally:
        for feeder in feeders:
            feeder.cancel()
