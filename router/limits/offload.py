"""Keeps work whose cost grows with a request off the event loop, which every stream needs.

A thread hands the GIL back between two bytecodes, but not inside a call of C. sizes.py bounds
those calls.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# One turn of the loop takes the GIL many times, and would wait for a large call at each. So after
# one of those, the loop has this long to itself.
_REST_S = 0.01


class Offload:
    """Small work costs less than a change of thread, and runs at once. Large work takes turns on a
    thread of its own, so that it neither multiplies its memory nor holds up the rest."""

    def __init__(self, name: str, *, small: int, large: int, threads: int | None) -> None:
        self._small, self._large = small, large
        self._pool = ThreadPoolExecutor(threads, name)
        self._one_at_a_time = ThreadPoolExecutor(1, f"{name}-large")
        self._turn, self._rested_at = asyncio.Lock(), 0.0

    async def run(self, size: int, work: Callable[[], T]) -> T:
        if size <= self._small:
            return work()
        loop = asyncio.get_running_loop()
        if size <= self._large:
            return await loop.run_in_executor(self._pool, work)
        async with self._turn:
            await asyncio.sleep(self._rested_at - time.monotonic())
            try:
                return await loop.run_in_executor(self._one_at_a_time, work)
            finally:
                self._rested_at = time.monotonic() + _REST_S
