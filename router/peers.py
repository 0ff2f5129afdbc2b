"""The cluster's other routers. Each tells every other what its tenants are using, as that changes.

The ledger has the balances. This adds what only a router knows: open requests, tokens and bids. A
router that dies drops out with its connections, so its requests can be resumed within their caps.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections.abc import Coroutine
from typing import Any, Literal

from volery.protos.wire.channel import HEARTBEAT_S, Channel
from volery.protos.wire.frames import Endpoint, Presence, Reply
from volery.router.accounts.bank import Bank
from volery.router.fleet.fleet import DISCOVERY_PERIOD_S, Discover
from volery.router.models import Models

logger = logging.getLogger(__name__)

GAP_S = 0.005  # between two reports, for each other router
_FOLLOW_S = 3.0  # how long a change waits for another router to follow it

Change = Literal["tenants", "models"]  # a model has pipelines and adapters


class Peers:
    def __init__(self, bank: Bank, models: Models, router_id: str, silence_limit_s: float) -> None:
        self._bank, self._models, self._silence_limit_s = bank, models, silence_limit_s
        self.endpoint = Endpoint(router_id, "", 0, secrets.token_hex(32))
        self._heard: dict[Channel, Presence] = {}
        self._dialled: dict[str, Channel | None] = {}  # None while it connects
        self._tasks: set[asyncio.Task[None]] = set()
        self._announcing = asyncio.Lock()
        self._listener: asyncio.Server | None = None

    @property
    def everyone(self) -> list[Presence]:
        """This router too, in the order of their ids."""
        latest = {x.endpoint.id: x for x in [*self._heard.values(), self._presence()]}
        return [latest[router_id] for router_id in sorted(latest)]

    async def start(self, host: str, discover: Discover) -> None:
        self._listener = await asyncio.start_server(self._listen, host, 0)
        port = self._listener.sockets[0].getsockname()[1]
        self.endpoint = self.endpoint._replace(host=host, port=port)
        self._spawn(self._keep_finding(discover))
        self._spawn(self._keep_telling())

    def stop(self) -> None:
        if self._listener:
            self._listener.close()
        for task in self._tasks:
            task.cancel()
        for channel in filter(None, [*self._heard, *self._dialled.values()]):
            channel.close()

    async def announce(self, change: Change) -> None:
        """It is in the ledger. Returns when the others act on it, or have had their time."""

        async def tell(channel: Channel) -> None:
            channel.send(self._presence()._replace(changed=change))
            try:
                await channel.receive(Reply)
            except ConnectionError:  # it reads the ledger by itself, a little later
                channel.close()

        async def tell_all() -> None:
            async with self._announcing:
                await asyncio.gather(*map(tell, filter(None, self._dialled.values())))

        await asyncio.shield(tell_all())

    async def await_room(self, api_key: str) -> None:
        """A request may follow at once on one that has ended at another router. So if those put its
        tenant at `max_running`, it waits for their next reports."""
        account = self._heard and self._bank.find(api_key)
        if account and account.elsewhere.running and account.is_at_most_running:
            await asyncio.sleep(GAP_S * (len(self._heard) + 1))

    def _presence(self) -> Presence:
        models = self._models
        open_requests = models.open_requests()
        return Presence(self.endpoint, os.getpid(), open_requests, models.num_moves)

    async def _keep_telling(self) -> None:
        while True:
            self._bank.use_changed.clear()
            presence = self._presence()._replace(tenants=self._bank.take_use())
            for router_id, channel in list(self._dialled.items()):
                if channel and channel.closed:
                    del self._dialled[router_id]
                elif channel:
                    channel.send(presence)
            await asyncio.sleep(GAP_S * len(self._dialled) or HEARTBEAT_S / 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._bank.use_changed.wait(), HEARTBEAT_S)

    async def _keep_finding(self, discover: Discover) -> None:
        while True:
            try:
                for endpoint in await discover():
                    self._meet(endpoint)
            except Exception as error:  # the connections that exist go on without it
                logger.info("could not list the routers: %r", error)
            await asyncio.sleep(DISCOVERY_PERIOD_S * max(len(self._dialled), 1))

    def _meet(self, endpoint: Endpoint) -> None:
        if endpoint.id != self.endpoint.id and endpoint.id not in self._dialled:
            self._dialled[endpoint.id] = None
            self._spawn(self._dial(endpoint))

    async def _dial(self, endpoint: Endpoint) -> None:
        try:
            self._dialled[endpoint.id] = await Channel.dial(endpoint, _FOLLOW_S + HEARTBEAT_S)
            self._bank.use_changed.set()
        except OSError as error:
            logger.info("no link to router %s: %s", endpoint.id, error)
            del self._dialled[endpoint.id]

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer, self._silence_limit_s)
        try:
            await channel.accept(self.endpoint.secret)
            while True:
                self._heard[channel] = presence = await channel.receive(Presence)
                self._meet(presence.endpoint)
                if presence.changed:
                    self._spawn(self._follow(presence.changed, channel))
                else:
                    self._bank.note_use(channel, presence.tenants, time.time())
        except ConnectionError:
            pass
        finally:
            channel.close()
            self._heard.pop(channel, None)
            self._bank.note_use(channel, {}, time.time())

    async def _follow(self, change: str, channel: Channel) -> None:
        follow = self._bank.follow_ledger if change == "tenants" else self._models.follow_ledger
        await asyncio.wait([self._spawn(follow())], timeout=_FOLLOW_S)
        channel.send(Reply(change, None))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
