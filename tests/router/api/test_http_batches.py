"""The parts of one HTTP request, as they are merged."""

import asyncio
from types import SimpleNamespace

import pytest

from volery.router.accounts.billing import Caller
from volery.router.api.http.batches import merged


def test_a_piece_that_waits_behind_a_failure_does_not_count_as_delivered():
    taken, delivered = [], []

    async def part(number, _):
        if number == 1:
            raise ValueError
        yield number
        delivered.append(number)

    async def main():
        pace = SimpleNamespace(step=nothing, cancel=lambda _: None)  # it may cancel much later
        router = SimpleNamespace(places=lambda _: asyncio.Semaphore(3), pace=pace)
        with pytest.raises(ValueError):
            async for piece in merged(router, Caller(), SimpleNamespace(size=3), part):
                taken.append(piece)
        await asyncio.sleep(0.01)

    async def nothing():
        pass

    asyncio.run(main())
    assert taken == delivered == [0]
