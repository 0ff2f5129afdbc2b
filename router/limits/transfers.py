"""Bounds the bytes and the time that the router spends waiting on its clients.

When the bytes run out, the transfer that has held the most for the longest is dropped. Refusing
newcomers instead would let a few stalled clients shut everyone out.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice

from volery.protos.api.errors import Exhausted, TooSlow

SWEEP_S = 1.0
_DROPS_IN_A_TURN = 256


@dataclass(eq=False, slots=True)
class Transfer:
    drop: Callable[[Exception], object]  # is given the reason, and must free the bytes
    began: float
    moved: float  # when its client last sent or took anything
    size: int = 0
    unseen_bytes: int = 0  # if its progress cannot be seen: what it may come to hold


class Transfers:
    def __init__(
        self, what: str, most_bytes: int, silence_s: float, whole_s: float = math.inf
    ) -> None:
        self.total_bytes = 0
        self._what, self._most_bytes = what, most_bytes
        self._silence_s, self._whole_s = silence_s, whole_s
        self._open: set[Transfer] = set()
        self._sweeping = False

    def begin(self, drop: Callable[[Exception], object], unseen_bytes: int = 0) -> Transfer:
        now = time.monotonic()
        self._open.add(transfer := Transfer(drop, now, now, unseen_bytes=unseen_bytes))
        self._sweep_in(SWEEP_S)
        return transfer

    def resize(self, transfer: Transfer, size: int) -> None:
        """It may drop any transfer, this one too."""
        if transfer in self._open:
            self.total_bytes += size - transfer.size
            transfer.size = size
        while self.total_bytes > self._most_bytes:
            now = time.monotonic()
            worst = max(self._open, key=lambda x: x.size * (now - x.moved + SWEEP_S))
            self._drop(worst, self._full())

    def progress(self, transfer: Transfer, size: int) -> None:
        transfer.moved = time.monotonic()
        self.resize(transfer, size)

    def end(self, transfer: Transfer) -> None:
        if transfer in self._open:
            self._open.remove(transfer)
            self.total_bytes -= transfer.size

    @asynccontextmanager
    async def waiting(self, unseen_bytes: int = 0) -> AsyncIterator[Transfer]:
        """A transfer that is dropped by raising Exhausted or TooSlow in the block."""
        reasons: list[Exception] = []

        def drop(reason: Exception) -> None:
            reasons.append(reason)
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                transfer = self.begin(drop, unseen_bytes)
                try:
                    yield transfer
                finally:
                    self.end(transfer)
        except TimeoutError:
            raise reasons[0] from None

    def _sweep(self) -> None:
        self._sweeping, now = False, time.monotonic()
        crowded_out = self._count_unseen(now)
        reasons = (
            (x, self._full() if x in crowded_out else self._overdue(x, now)) for x in self._open
        )
        verdicts = ((x, reason) for x, reason in reasons if reason)
        dropped = list(islice(verdicts, _DROPS_IN_A_TURN))
        for transfer, reason in dropped:
            self._drop(transfer, reason)
        if self._open:
            self._sweep_in(0.01 if len(dropped) == _DROPS_IN_A_TURN else SWEEP_S)

    def _count_unseen(self, now: float) -> set[Transfer]:
        """One that is unseen counts in full once it is no longer new. Returns those, the oldest,
        that there is no room for."""
        slow = [x for x in self._open if x.unseen_bytes and now - x.began > SWEEP_S]
        slow.sort(key=lambda x: x.began, reverse=True)
        room = self._most_bytes
        for number, transfer in enumerate(slow):
            if (room := room - transfer.unseen_bytes) < 0:
                return set(slow[number:])
            self.resize(transfer, transfer.unseen_bytes)
        return set()

    def _overdue(self, transfer: Transfer, now: float) -> Exception | None:
        if now - transfer.began > self._whole_s:
            return TooSlow(f"the request did not arrive within {self._whole_s:g} s")
        if not transfer.unseen_bytes and now - transfer.moved > self._silence_s:
            return TooSlow(f"the client was silent for {self._silence_s:g} s")
        return None

    def _full(self) -> Exhausted:
        limit = f"{self._most_bytes >> 20} MiB of {self._what}"
        return Exhausted(f"the router is at its limit of {limit}")

    def _drop(self, transfer: Transfer, reason: Exception) -> None:
        self.end(transfer)
        transfer.drop(reason)

    def _sweep_in(self, seconds: float) -> None:
        if not self._sweeping:
            self._sweeping = True
            asyncio.get_running_loop().call_later(seconds, self._sweep)
