"""Spreads many small steps over turns of the event loop, so that streams move between them."""

import asyncio

_STEPS_IN_A_TURN = 32


class Pace:
    """The steps of a turn are shared: with an allowance each, a crowd would still fill it."""

    def __init__(self) -> None:
        self._steps = 0

    def must_pause(self) -> bool:
        """Counts a step that was just taken, and says whether the next must wait a turn."""
        if not self._steps:
            asyncio.get_running_loop().call_soon(self._renew)
        self._steps += 1
        return self._steps >= _STEPS_IN_A_TURN

    def _renew(self) -> None:
        self._steps = 0
