"""Keeps a link to every live worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from volery.protos.errors import Unavailable
from volery.protos.frames import Endpoint
from volery.router.catalogues import CatalogueKeeper
from volery.router.desk import Ticket
from volery.router.dispatch import Dispatcher
from volery.router.link import WorkerLink

logger = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[list[Endpoint]]]

DISCOVERY_PERIOD_S = 1.0


class Fleet:
    """Discovery only adds workers. One leaves when its link breaks, not when a listing omits it."""

    def __init__(self, discover: Discover, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.links: list[WorkerLink] = []
        self.watchers: list[Callable[[], Awaitable[None]]] = []  # told when `links` changes
        self.ready = asyncio.Event()  # set while there is a link
        self.catalogues = CatalogueKeeper(self.links)
        self._discover = discover
        self._tasks: dict[str, asyncio.Task[None]] = {}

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
            if not ticket.desk.open:
                raise Unavailable(f"worker {ticket.desk.id} was lost")
            yield next(link for link in self.links if link.desk is ticket.desk)
        finally:
            self.dispatcher.end(ticket)

    async def run(self) -> None:
        try:
            while True:
                try:
                    endpoints = await self._discover()
                except Exception as error:  # the links that exist go on without it
                    logger.info("could not list the workers: %r", error)
                    endpoints = []
                for endpoint in endpoints:
                    if endpoint.worker_id not in self._tasks:
                        self._tasks[endpoint.worker_id] = asyncio.create_task(self._keep(endpoint))
                await asyncio.sleep(DISCOVERY_PERIOD_S)
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _keep(self, endpoint: Endpoint) -> None:
        try:
            link = await WorkerLink.connect(endpoint, self.dispatcher)
            joining = asyncio.create_task(self._join(link))
            try:
                await link.relay()
            finally:
                joining.cancel()
                self.dispatcher.leave(link.desk)
                if link in self.links:
                    self.links.remove(link)
                    await self._tell_watchers()
        except OSError as error:
            logger.warning("no link to worker %s: %s", endpoint.worker_id, error)
        finally:
            del self._tasks[endpoint.worker_id]

    async def _join(self, link: WorkerLink) -> None:
        try:
            await self.catalogues.admit(link)
        except ConnectionError as error:
            logger.warning("worker %s cannot be used: %s", link.id, error)
            link.close()
        else:
            self.links.append(link)
            self.dispatcher.join(link.desk)
            await self._tell_watchers()

    async def _tell_watchers(self) -> None:
        (self.ready.set if self.links else self.ready.clear)()
        for watcher in self.watchers:
            await watcher()
