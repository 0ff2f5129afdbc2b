"""The sharing of an event loop's turns."""

import asyncio
from collections import Counter

from volery.router.limits.pace import Pace


def test_a_crowd_shares_the_steps_of_a_turn():
    async def crowd():
        pace, steps = Pace(), Counter()

        async def work():
            for _ in range(100):
                await pace.step()
                steps[len(turns)] += 1

        turns, working = [], asyncio.gather(*(work() for _ in range(40)))
        while not working.done():
            turns.append(await asyncio.sleep(0))
        return steps

    steps = asyncio.run(crowd())
    assert steps.total() == 4000
    assert max(steps.values()) == 16
