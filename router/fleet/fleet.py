"""Keeps a link to every live worker."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from volery.protos.api.errors import Unavailable
from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.frames import Endpoint
from volery.router.fleet.link import WorkerLink, WorkerLost
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Stage, Ticket

logger = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[list[Endpoint]]]
Wake = Callable[[], Awaitable[object]]  # asks for a first worker, and returns when it runs
Admit = Callable[[WorkerLink], Awaitable[None]]

DISCOVERY_PERIOD_S = 1.0
_ASKED_IN_A_PERIOD = 32  # workers: a listing asks each one
ADMISSION_S = 15.0  # a long change to a pipeline keeps a new worker from generating no longer


class Fleet:
    """Discovery only adds workers. One leaves when its link breaks, not when a listing omits it."""

    def __init__(
        self, discover: Discover, dispatcher: Dispatcher, wake: Wake | None = None
    ) -> None:
        """With `wake`, having no workers is normal while no request needs one."""
        self.dispatcher, self._options = dispatcher, dispatcher.options
        self.links: list[WorkerLink] = []
        self.admitting: set[WorkerLink] = set()
        self.block_size = 0  # this and the limits stay as they were while there is no worker
        self._limits: ModelLimits | None = None
        self._most_links = 0
        self._changed = asyncio.Condition()
        self._discover, self._wake = discover, wake
        self._waking: asyncio.Task[None] | None = None
        self.num_waiting = 0  # requests that no worker can take yet
        self.on_change: Callable[[], object] = lambda: None  # a link has opened or broken
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def asleep(self) -> bool:
        return bool(self._wake) and not (self.links or self.num_waiting)

    async def limits(self) -> ModelLimits:
        """Those of the roomiest worker: pools differ if devices do. Waits for the first worker."""
        if not self._limits:
            async with self.patience():
                await self.linked()
        assert self._limits
        return self._limits

    async def until(self, holds: Callable[[], bool]) -> None:
        """It is tried again each time that a link opens or breaks."""
        async with self._changed:
            await self._changed.wait_for(holds)

    async def linked(self, pipelines: Iterable[str] = ()) -> None:
        """Until some worker that has been admitted has all of these."""

        def is_ready(link: WorkerLink) -> bool:
            return link not in self.admitting and link.about.pipelines.keys() >= {*pipelines}

        await self.until(lambda: any(map(is_ready, self.links)))

    @asynccontextmanager
    async def patience(self) -> AsyncIterator[None]:
        """Bounds a wait for workers, and has one started if need be."""
        self.num_waiting += 1
        try:
            async with asyncio.timeout(self._options.worker_wait_s):
                yield
        except TimeoutError:
            raise Unavailable("no worker is ready") from None
        finally:
            self.num_waiting -= 1

    async def awake(self) -> None:
        """If it has scaled to zero, until it has a worker again."""
        if self._wake:
            async with self.patience():
                await self.linked()

    async def wait_for(self, ticket: Ticket, spare: bool = False) -> None:
        """Until a worker can take it; with `spare`, and another is left, if there ever were two."""

        def enough() -> bool:
            wanted = min(self._most_links, 2) if spare else 1
            return len(self.links) >= wanted and any(x.view.fits(ticket.demand) for x in self.links)

        await self.until(enough)

    @asynccontextmanager
    async def turn(self, ticket: Ticket) -> AsyncIterator[WorkerLink]:
        """Wait until the ticket's round closes. Raises its refusal, if it gets one instead.

        A round's members wake in its order, in one turn of the event loop, and so share a frame.
        """
        notified = asyncio.Event()
        ticket.notify = lambda _: notified.set()
        try:
            self.dispatcher.submit(ticket)
            await notified.wait()
            if ticket.refusal:
                raise ticket.refusal
            worker_id = ticket.assignment.worker_id
            if ticket.stage is Stage.ENDED:  # the worker went before it saw the request
                raise WorkerLost(worker_id, "drained")
            yield next(link for link in self.links if link.id == worker_id)
        finally:
            self.dispatcher.end(ticket)

    async def run(self, admit: Admit | None = None) -> None:
        """A worker gets no requests until `admit` has returned; or, if it can generate, until that
        has taken `ADMISSION_S`."""
        try:
            while True:
                try:
                    endpoints = await self._discover()
                except Exception as error:  # the links that exist go on without it
                    logger.info("could not list the workers: %r", error)
                    endpoints = []
                for endpoint in endpoints:
                    if endpoint.id not in self._tasks:
                        self._tasks[endpoint.id] = asyncio.create_task(self._keep(endpoint, admit))
                if self._wake and self.num_waiting and not (self._tasks or self._waking):
                    self._waking = asyncio.create_task(self._ask_for_worker(self._wake))
                periods = max(len(self.links) / _ASKED_IN_A_PERIOD, 1)
                hurry = not (self.links or self.asleep)
                await asyncio.sleep(DISCOVERY_PERIOD_S * (0.2 if hurry else periods))
        finally:
            if self._waking:
                self._waking.cancel()
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _ask_for_worker(self, wake: Wake) -> None:
        try:
            await wake()
        except Exception as error:  # it is asked again while requests wait
            logger.warning("no worker was started: %r", error)
        finally:
            self._waking = None

    async def _keep(self, endpoint: Endpoint, admit: Admit | None) -> None:
        try:
            link = await WorkerLink.connect(endpoint, self.dispatcher)
            joining = asyncio.create_task(self._join(link, admit))
            try:
                await link.relay()
            finally:
                joining.cancel()
                self.dispatcher.leave(link.view)
                if link in self.links:
                    self.links.remove(link)
                    self._most_links -= link.view.draining  # it was meant to go
                    await self.note_change()
        except OSError as error:
            logger.warning("no link to worker %s: %s", endpoint.id, error)
        finally:
            del self._tasks[endpoint.id]

    async def _join(self, link: WorkerLink, admit: Admit | None) -> None:
        if admit:
            self.admitting.add(link)
            patience_s = ADMISSION_S if link.about.limits.kv_tokens else math.inf
            regardless = asyncio.create_task(self._add(link, after_s=patience_s))
            try:
                await admit(link)
            finally:
                regardless.cancel()
                self.admitting.remove(link)
        await self._add(link)

    async def _add(self, link: WorkerLink, after_s: float = 0) -> None:
        if after_s:
            await asyncio.sleep(after_s)
        if link not in self.links and not link.broken:
            self.links.append(link)
            self.dispatcher.join(link.view)
        await self.note_change()

    async def note_change(self) -> None:
        if abouts := [link.about for link in self.links]:
            self._limits = max((x.limits for x in abouts), key=lambda x: x.max_length)
            self.block_size = max(x.block_size for x in abouts)
            self._most_links = max(self._most_links, len(abouts))
        self.on_change()
        async with self._changed:
            self._changed.notify_all()
