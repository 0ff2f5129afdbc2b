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
from collections.abc import Callable, Coroutine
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
Question = Change | Literal["metrics"]


class Peers:
    def __init__(self, bank: Bank, models: Models, router_id: str, silence_limit_s: float) -> None:
        self._bank, self._models, self._silence_limit_s = bank, models, silence_limit_s
        self.endpoint = Endpoint(router_id, "", 0, secrets.token_hex(32))
        self._heard: dict[Channel, Presence] = {}
        self._dialled: dict[str, Channel | None] = {}  # None while it connects
        self._tasks: set[asyncio.Task[None]] = set()
        self.answers: dict[str, Callable[[], Coroutine[Any, Any, Any]]] = {
            "tenants": bank.follow_ledger,
            "models": models.follow_ledger,
        }
        self._asking = asyncio.Lock()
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
        await self._ask(change, list(self._dialled))  # one that misses it reads the ledger later

    async def ask_this_host(self, question: Question) -> list[Any]:
        """The answers of the other routers on it, from those that give one in time."""
        endpoints = (x.endpoint for x in self._heard.values())
        near = {x.id for x in endpoints if x.host == self.endpoint.host}
        return await self._ask(question, sorted(near)) if near else []

    async def await_room(self, api_key: str) -> None:
        """A request may follow at once on one that has ended at another router. So if those put its
        tenant at `max_running`, it waits for their next reports."""
        account = self._heard and self._bank.find(api_key)
        if account and account.elsewhere.running and account.is_at_most_running:
            await asyncio.sleep(GAP_S * (len(self._heard) + 1))

    async def _ask(self, question: Question, router_ids: list[str]) -> list[Any]:
        async def ask(channel: Channel) -> Any:
            channel.send(self._presence()._replace(changed=question))
            try:
                return (await channel.receive(Reply)).value
            except ConnectionError:
                channel.close()

        async def ask_all() -> list[Any]:
            async with self._asking:
                channels = filter(None, map(self._dialled.get, router_ids))
                return list(filter(None, await asyncio.gather(*map(ask, channels))))

        return await asyncio.shield(ask_all())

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
                    self._spawn(self._answer(presence.changed, channel))
                else:
                    self._bank.note_use(channel, presence.tenants, time.time())
        except ConnectionError:
            pass
        finally:
            channel.close()
            self._heard.pop(channel, None)
            self._bank.note_use(channel, {}, time.time())

    async def _answer(self, question: str, channel: Channel) -> None:
        value = None
        try:
            if answer := self.answers.get(question):  # a router that is starting has no metrics
                with contextlib.suppress(TimeoutError):
                    value = await asyncio.wait_for(asyncio.shield(self._spawn(answer())), _FOLLOW_S)
        finally:
            channel.send(Reply(question, value))

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
