"""Follows the models of other Serve applications, which join this cluster and leave it again.

Serve restarts all of an application when any of its arguments changes. So a model that is to change
by itself has an application of its own.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from volery.protos.api.errors import SetupError
from volery.router.fleet.fleet import Discover, Wake
from volery.router.served_model import ModelPlan, ServedModel
from volery.router.service import RouterService

logger = logging.getLogger(__name__)

PERIOD_S, _LONGEST_PERIOD_S = 2.0, 15.0
_START_S = 60
_REST = 50  # times as long as a listing takes, which grows with the number of replicas


class Offer(NamedTuple):
    """One model of a joined application."""

    version: str  # another for each deployment of the application
    plan: ModelPlan
    discover: Discover
    wake: Wake | None = None


# By application. One that does not answer just now has None, and keeps what it has offered.
ListOffers = Callable[[], Awaitable[Mapping[str, Sequence[Offer] | None]]]


class _Guest(NamedTuple):
    application: str
    version: str
    joining: asyncio.Task[None]


class Guests:
    def __init__(self, service: RouterService, list_offers: ListOffers) -> None:
        self._service, self._models, self._list_offers = service, service.models, list_offers
        self._guests: dict[str, _Guest] = {}  # by the model's name
        self._refused: set[str] = set()  # versions, so that each is logged once

    async def run(self) -> None:
        """Runs until it is cancelled."""
        try:
            took_s = 0.0
            while True:
                await asyncio.sleep(min(max(PERIOD_S, _REST * took_s), _LONGEST_PERIOD_S))
                start = time.monotonic()
                await self.follow()
                took_s = time.monotonic() - start
        finally:
            for guest in self._guests.values():
                guest.joining.cancel()

    async def start(self) -> None:
        """Until it has every application's models, or one has been slow to answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_S):
                while not await self.follow():  # noqa: ASYNC110
                    await asyncio.sleep(PERIOD_S / 4)

    async def follow(self) -> bool:
        """New names are served at once, and a replacement when it can answer. Returns whether all
        applications have answered."""
        try:
            applications = await self._list_offers()
        except Exception as error:  # the models that are here go on without it
            logger.info("could not list the joined applications: %r", error)
            return False
        for name, guest in list(self._guests.items()):
            offers = applications.get(guest.application, ())
            if offers is not None and all(x.plan.name != name for x in offers):
                self._guests.pop(name).joining.cancel()
                if model := self._models.get(name):
                    self._models.retire(model)
        for application, offers in sorted(applications.items()):
            for offer in offers or ():
                await self._consider(application, offer)
        return None not in applications.values()

    async def _consider(self, application: str, offer: Offer) -> None:
        guest = self._guests.get(name := offer.plan.name)
        if guest and guest.version == offer.version:
            return
        try:
            if guest.application != application if guest else self._models.get(name):
                raise SetupError("the cluster has a model of that name")
            if taken := self._models.names_taken_from(offer.plan):
                raise SetupError(f"the cluster has something else called {min(taken)}")
            model = await self._service.link(offer.plan, offer.discover, offer.wake)
        except Exception as error:  # the other models go on
            if offer.version not in self._refused:
                logger.error("%s of application %s is not served: %s", name, application, error)
            self._refused.add(offer.version)
            return
        if guest:
            guest.joining.cancel()
        else:
            self._models.offer(model)
        joining = asyncio.create_task(self._take_over(model))
        self._guests[name] = _Guest(application, offer.version, joining)

    async def _take_over(self, model: ServedModel) -> None:
        if self._models.get(model.name) is model:
            return
        try:
            await model.until_it_can_answer()
        except asyncio.CancelledError:
            self._models.retire(model)
            raise
        self._models.offer(model)
