"""The parts of one HTTP request, as they are merged."""

import asyncio
from types import SimpleNamespace

import pytest

from volery.router.accounts.billing import Batch, Caller, RequestBilling
from volery.router.api.http.batches import merged


def taken_before_a_failure(part):
    async def main():
        pace = SimpleNamespace(step=nothing, cancel=lambda _: None)  # it may cancel much later
        router = SimpleNamespace(places=lambda _: asyncio.Semaphore(3), pace=pace)
        with pytest.raises(ValueError):
            async for piece in merged(router, Caller(), Batch(3, pays_at_end=False), part):
                taken.append(piece)
        await asyncio.sleep(0.05)

    async def nothing():
        pass

    taken = []
    asyncio.run(main())
    return taken


def test_a_piece_that_waits_behind_a_failure_does_not_count_as_delivered():
    delivered = []

    async def part(number, _):
        if number == 1:
            raise ValueError
        yield number
        delivered.append(number)

    assert taken_before_a_failure(part) == delivered == [0]


def test_just_the_parts_that_have_paid_are_sent_before_a_failure():
    """The first is paying when the second fails, and the third finishes later."""
    bank = SimpleNamespace(authenticate=lambda _: None, accounts={}, closing=False)
    paid = []

    class SlowLedger(RequestBilling):
        def pay(self):
            paid.append(self._caller.number)
            return asyncio.create_task(asyncio.sleep(0.01, 0))

    async def part(number, caller):
        if number == 1:
            raise ValueError
        await SlowLedger(bank, caller, "", "m", "m").settle()
        await asyncio.sleep(0.02 * number)
        yield number

    assert taken_before_a_failure(part) == paid == [0]
