"""The sharing of an event loop's turns."""

import asyncio
from collections import Counter

from volery.router.limits.pace import Pace


def test_a_crowd_shares_the_steps_of_a_turn_and_each_gets_one():
    async def crowd():
        pace, steps = Pace(), Counter()

        async def work():
            for _ in range(100):
                steps[len(turns)] += 1
                if pace.must_pause():
                    await asyncio.sleep(0)

        turns, working = [], asyncio.gather(*(work() for _ in range(40)))
        while not working.done():
            turns.append(await asyncio.sleep(0))
        return steps

    steps = asyncio.run(crowd())
    assert steps.total() == 4000
    assert 40 <= max(steps.values()) <= 40 + 2 * 32
