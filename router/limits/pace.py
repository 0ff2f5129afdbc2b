"""Spreads many small steps over turns of the event loop, so that streams move between them."""

import asyncio

_STEPS_IN_A_TURN = 16


class Pace:
    """The steps of a turn are shared: with an allowance each, a crowd would still fill it."""

    def __init__(self) -> None:
        self._steps = asyncio.Semaphore(_STEPS_IN_A_TURN)
        self._chores: set[asyncio.Task[None]] = set()

    async def step(self) -> None:
        """Returns in a turn that has room for one more."""
        await self._steps.acquire()
        asyncio.get_running_loop().call_soon(self._steps.release)

    def cancel(self, tasks: list[asyncio.Task[None]]) -> None:
        """The last go first, so that none is sent into the room that the others leave."""

        async def one_by_one() -> None:
            while tasks:
                if not (task := tasks.pop()).done():
                    await self.step()
                    task.cancel()

        self._chores.add(chore := asyncio.create_task(one_by_one()))
        chore.add_done_callback(self._chores.remove)
