"""Runs the parts of one HTTP request side by side, each as a request of its own."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.money import Charge
from volery.router.accounts.billing import Batch, Caller
from volery.router.api.http.bodies import MAX_BATCH
from volery.router.api.http.errors import Json
from volery.router.core import Router
from volery.router.limits.tracebacks import to_keep

T = TypeVar("T")


def as_batch(name: str, given: str | list[Any]) -> list[Any]:
    """One text or list of token ids, or a list of those."""
    if isinstance(given, str) or not given or isinstance(given[0], int):
        return [given]
    if len(given) > MAX_BATCH:
        raise InvalidRequest(name, f"has {len(given)} entries; the limit is {MAX_BATCH}")
    return given


def charges_json(charges: Sequence[Charge | None]) -> Json:
    """A batch is several requests, each with its own round."""
    return {"charge": charges[0]} if len(charges) == 1 else {"charges": charges}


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
            batch.failure = batch.failure or type(error)  # no part pays as it finishes from now on
            batch.paid.discard(number)
            if batch.paid:  # their last pieces go first
                await asyncio.wait([feeders[x] for x in batch.paid])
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
                    ready.put_nowait(piece)  # or a part would take its next piece for delivered
                    raise piece
                yield piece
    finally:
        starting.cancel()
        router.pace.cancel(feeders)
