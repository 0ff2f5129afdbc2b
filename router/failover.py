"""Takes a request to a worker, and to another if that one is lost.

A request earns a *strike* for each worker that dies under it, and a token in between clears its
earlier ones. With two strikes, or after an engine's crash, it is a *suspect*: suspects go one at a
time, and never to the last worker. Past `max_moves` strikes it fails, and is barred for a while.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from xxhash import xxh3_128_digest

from volery.protos.errors import GenerationFailed, InvalidRequest
from volery.router.desk import Ticket
from volery.router.dispatch import NoWorker
from volery.router.fleet import Fleet
from volery.router.link import WorkerLink, WorkerLost
from volery.router.quotas import Quota

BARRED_S = 600
_MOST_BARRED = 4096

T = TypeVar("T")


class Failover:
    def __init__(self, fleet: Fleet) -> None:
        self.moves = 0
        options = fleet.dispatcher.options
        self._fleet, self._most = fleet, options.max_moves
        waiting = "tokens that wait for a worker"
        self._parked = Quota(waiting, options.max_queue_tokens, options.tenant_share)
        self._probation = asyncio.Semaphore()
        self._barred: dict[bytes, float] = {}  # until when, soonest first

    async def run(
        self,
        ticket: Ticket,
        content: object,
        send: Callable[[WorkerLink, Ticket], Awaitable[T]],
        progress: Callable[[], int] = int,
    ) -> T:
        """Retries have equal `content`. `progress` is the length of the longest output so far."""
        self._check(content)
        first, strikes, suspect = ticket, 0, False
        while True:
            done = progress()
            try:
                async with AsyncExitStack() as trial:
                    if suspect:
                        await self._fleet.wait_for(
                            ticket, spare=True
                        )  # together, and again in turn
                        await self._probation.acquire()
                        ticket.on_start = release = _once(self._probation.release)
                        trial.callback(release)
                    if ticket is not first:
                        await self._fleet.wait_for(ticket, spare=suspect)
                    link = await trial.enter_async_context(self._fleet.turn(ticket))
                    self.moves += ticket is not first
                    return await send(link, ticket)
            except NoWorker:  # there was none, or its own went while it was queued
                ticket.refusal = None
                with self._parked.holding(ticket.tenant, ticket.prompt_tokens * (ticket is first)):
                    await self._fleet.wait_for(ticket)
            except WorkerLost as lost:
                if lost.state != "drained":
                    strikes = 1 if progress() > done else strikes + 1
                    suspect = strikes > 1 or lost.state == "crashed"
                if strikes > self._most:
                    self._bar(content)
                    problem = f"{strikes} worker(s) died while running this request (max_moves)"
                    raise GenerationFailed(problem) from lost
                ticket = first.moved(progress())

    def _check(self, content: object) -> None:
        now = time.monotonic()
        while self._barred and next(iter(self._barred.values())) <= now:
            del self._barred[next(iter(self._barred))]
        if self._barred and (until := self._barred.get(_digest(content))):
            problem = f"workers died while running it, so it is refused for {until - now:.0f} s"
            raise InvalidRequest("request", problem)

    def _bar(self, content: object) -> None:
        self._barred.setdefault(_digest(content), time.monotonic() + BARRED_S)
        if len(self._barred) > _MOST_BARRED:
            del self._barred[next(iter(self._barred))]


def _digest(content: object) -> bytes:
    return xxh3_128_digest(repr(content).encode())


def _once(action: Callable[[], object]) -> Callable[[], object]:
    left = [action]
    return lambda: left and left.pop()()
