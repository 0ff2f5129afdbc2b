"""Takes a request to a worker, and to another if that one is lost.

A request earns a *strike* for each worker that dies under it, and a token in between clears its
earlier ones. With two strikes, or after an engine's crash, it is a *suspect*: suspects go one at a
time, and never to the last worker. Past `max_moves` strikes it fails. A suspect's retries inherit
its strikes for a while.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NamedTuple, TypeVar

from xxhash import xxh3_128_digest

from volery.protos.api.errors import GenerationFailed, InvalidRequest
from volery.router.fleet.fleet import Fleet
from volery.router.fleet.link import WorkerLink, WorkerLost
from volery.router.limits.quotas import Quota
from volery.router.limits.tracebacks import drop_tracebacks
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import NoWorker
from volery.router.scheduling.ticket import Ticket

REMEMBERED_S = 600
_MOST_REMEMBERED = 4096

T = TypeVar("T")


class _Record(NamedTuple):
    strikes: int
    until: float


class Failover:
    def __init__(self, fleet: Fleet, options: RouterOptions) -> None:
        self.moves = 0
        self._fleet, self._most = fleet, options.max_moves
        waiting = "tokens that wait for a worker"
        self._parked = Quota(waiting, options.max_queue_tokens, options.tenant_share)
        self._probation = asyncio.Semaphore()
        self._suspects: dict[bytes, _Record] = {}  # oldest first

    async def run(
        self,
        ticket: Ticket,
        content: object,
        send: Callable[[WorkerLink, Ticket], Awaitable[T]],
        progress: Callable[[], int] = lambda: 0,
    ) -> T:
        """Retries have equal `content`. `progress` is the length of the longest open choice."""
        first, strikes = ticket, self._inherited(content)
        suspect = strikes > 0
        while True:
            done, was_alive = progress(), False
            try:
                async with AsyncExitStack() as stack:
                    if suspect:
                        await self._await_trial(ticket, stack)
                    link = await stack.enter_async_context(self._fleet.turn(ticket))
                    self.moves += ticket is not first
                    was_alive = not link.overdue  # a lost node's links time out one by one
                    result = await send(link, ticket)
                if suspect:
                    self._suspects.pop(_digest(content), None)
                return result
            except NoWorker as refusal:  # there was none, or its own went while it was queued
                drop_tracebacks(refusal)
                held = (
                    (ticket.demand.tenant, ticket.demand.prompt_tokens)
                    if ticket is first
                    else ("", 0)
                )
                with self._parked.holding(*held):
                    async with self._fleet.patience():
                        await self._fleet.wait_for(ticket)
            except WorkerLost as lost:
                drop_tracebacks(lost)
                if was_alive and lost.state != "drained":
                    strikes = 1 if progress() > done else strikes + 1
                    suspect = strikes > 1 or lost.state == "crashed"
                if suspect or strikes > self._most:
                    self._remember(content, strikes)
                if strikes > self._most:
                    problem = f"{strikes} worker(s) died while running this request (max_moves)"
                    raise GenerationFailed(problem) from lost
                ticket = Ticket(first.demand.after(progress()), urgent=True)

    async def _await_trial(self, ticket: Ticket, stack: AsyncExitStack) -> None:
        """The next suspect goes at this one's first token, or at its end."""
        held: list[None] = []

        def release() -> None:
            if held:
                held.clear()
                self._probation.release()

        stack.callback(release)
        ticket.on_start = release
        async with self._fleet.patience():
            await self._probation.acquire()
            held.append(None)
            await self._fleet.wait_for(ticket, spare=True)

    def _inherited(self, content: object) -> int:
        now = time.monotonic()
        while self._suspects and next(iter(self._suspects.values())).until <= now:
            del self._suspects[next(iter(self._suspects))]
        if not (self._suspects and (record := self._suspects.get(_digest(content)))):
            return 0
        if record.strikes > self._most:
            left = f"{record.until - now:.0f} s"
            raise InvalidRequest("request", f"workers died running it, so it is refused for {left}")
        return record.strikes

    def _remember(self, content: object, strikes: int) -> None:
        self._suspects.pop(digest := _digest(content), None)
        self._suspects[digest] = _Record(strikes, time.monotonic() + REMEMBERED_S)
        if len(self._suspects) > _MOST_REMEMBERED:
            del self._suspects[next(iter(self._suspects))]


def _digest(content: object) -> bytes:
    return xxh3_128_digest(repr(content).encode())
