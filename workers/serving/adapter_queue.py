"""Holds a worker's requests while their adapters are read, so the running batch waits for none."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from volery.protos.api.errors import GenerationFailed, InvalidRequest, SetupError
from volery.protos.api.request import Adapter, Request
from volery.workers.models.adapters.cache import AdapterCache
from volery.workers.models.adapters.files import AdapterWeights

T = TypeVar("T")


class AdapterQueue:
    """Use it on the event loop. With no `cache`, the worker has no engine."""

    def __init__(
        self,
        cache: AdapterCache | None,
        submit: Callable[[list[Request], Collection[str]], None],
        refuse: Callable[[str, Exception], None],
    ) -> None:
        self._cache, self._submit, self._refuse = cache, submit, refuse
        self._held: dict[Adapter, dict[str, Request]] = {}
        self._passed: dict[str, AdapterWeights] = {}  # kept on their way to the engine
        self._tasks: set[asyncio.Task[None]] = set()
        self._reading = asyncio.Lock()

    @property
    def held(self) -> list[Request]:
        """A router sends other requests past them."""
        return [request for own in self._held.values() for request in own.values()]

    def accept(self, requests: Iterable[Request], cancelled: Collection[str]) -> None:
        """The cancellations apply last."""
        ready = []
        for request in requests:
            if not (self._cache and request.adapter):
                ready.append(request)
                continue
            if weights := self._cache.find(request.adapter.digest):
                self._passed[request.id] = weights
                ready.append(request)
                continue
            if request.adapter not in self._held:
                self._tasks.add(
                    task := asyncio.create_task(self._fetch(self._cache, request.adapter))
                )
                task.add_done_callback(self._tasks.discard)
            self._held.setdefault(request.adapter, {})[request.id] = request
        for own in self._held.values():
            for request_id in cancelled:
                own.pop(request_id, None)
        self._submit(ready, cancelled)

    def forget_all_but(self, open_calls: Collection[str]) -> None:
        self._passed = {name: x for name, x in self._passed.items() if name in open_calls}

    async def check(self, source: str) -> Adapter:
        """Raises InvalidRequest."""
        if not (cache := self._cache):
            raise InvalidRequest(
                "model", "its workers run pipelines only; give a node an `adapter`"
            )
        try:
            return (await self._aside(lambda: cache.read(source)))[0]
        except SetupError as error:
            raise InvalidRequest("lora_path", str(error)) from error

    async def _fetch(self, cache: AdapterCache, adapter: Adapter) -> None:
        try:
            weights = await self._aside(lambda: cache.get(adapter))
        except Exception as error:
            for request_id in self._held.pop(adapter):
                self._refuse(request_id, GenerationFailed(f"its adapter cannot be read: {error}"))
        else:
            held = self._held.pop(adapter)
            self._passed |= dict.fromkeys(held, weights)
            self._submit(list(held.values()), ())

    async def _aside(self, read: Callable[[], T]) -> T:
        """One at a time. A thread that stayed would keep its OpenMP team, and slow the engine's."""
        async with self._reading:
            thread = ThreadPoolExecutor(1, "adapter")
            reading = asyncio.wrap_future(thread.submit(read))
            thread.shutdown(wait=False)
            return await reading
