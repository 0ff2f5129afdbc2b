"""Workers with no model, which speak the real channel. They show what the router itself costs."""

import asyncio
import itertools
import os
from array import array
from collections import deque
from typing import NamedTuple

from volery.protos.api.outputs import FinishReason, Output
from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.channel import HEARTBEAT_S, Channel
from volery.protos.wire.frames import (
    CacheChanges,
    Endpoint,
    Hello,
    Load,
    Step,
    Tokens,
    Welcome,
    Work,
)

_TEXT = 'A puffin — 海鹦 in Chinese — nests on "sea cliffs", and lays one egg a year.\n'
_CACHED_BLOCKS = 4096


class Pace(NamedTuple):
    step_s: float
    tokens: int = 1  # for each request in each step's frame
    blocks: int = 0  # that each step stores, and evicts once the cache is full


class FakeWorker:
    """A first token comes at once. The rest come at its `pace`."""

    def __init__(self, name: str, pace: Pace) -> None:
        self._name, self.pace = name, pace
        self._words = itertools.cycle(f" {word}" for word in _TEXT.split(" "))
        self._cached = deque(array("Q", os.urandom(8 * _CACHED_BLOCKS)))

    async def start(self) -> Endpoint:
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return Endpoint(self._name, "127.0.0.1", self._listener.sockets[0].getsockname()[1], "")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        router, limits = Channel(reader, writer), ModelLimits(1 << 20, 1 << 20, 1 << 24)
        await router.receive(Hello)
        router.send(Welcome(limits, {}, block_size=16, step_tokens=8192, pid=os.getpid()))
        snapshot = CacheChanges(0, array("Q", self._cached).tobytes(), whole=True)
        router.send(Step((), Load(), cache=[snapshot]))
        left: dict[str, int] = {}  # tokens, by request
        stepping = asyncio.create_task(self._keep_stepping(router, left))
        try:
            while True:
                if (work := await router.receive(Work)).requests:
                    left |= {x.id: x.params.max_tokens or 1 for x in work.requests}
                    firsts = [self._output(left, request.id) for request in work.requests]
                    router.send(Step(firsts, Load(running=len(left))))
                for request_id in work.cancelled:
                    left.pop(request_id, None)
        except ConnectionError:
            stepping.cancel()

    async def _keep_stepping(self, router: Channel, left: dict[str, int]) -> None:
        clock, serials = asyncio.get_running_loop().time, itertools.count(1)
        while True:
            start, pace, plain, lasts = clock(), self.pace, [], []
            for request_id, remaining in list(left.items()):
                left[request_id] -= (count := min(pace.tokens, remaining - 1))
                plain += [request_id] * count
                if count < pace.tokens:
                    lasts.append(self._output(left, request_id))
            tokens = Tokens(plain, [7] * len(plain), [*itertools.islice(self._words, len(plain))])
            cache = [self._changes(next(serials), pace.blocks)] if pace.blocks else []
            router.send(Step(lasts, Load(running=len(left)), cache=cache, tokens=tokens))
            await asyncio.sleep(min(pace.step_s, HEARTBEAT_S) - (clock() - start))

    def _output(self, left: dict[str, int], request_id: str) -> Output:
        if more := left.pop(request_id) - 1:
            left[request_id] = more
        reason: FinishReason | None = None if more else "length"
        return Output(request_id, 0, next(self._words), [7], reason)

    def _changes(self, serial: int, blocks: int) -> CacheChanges:
        self._cached.extend(array("Q", stored := os.urandom(8 * blocks)))
        evicted = array("Q", [self._cached.popleft() for _ in range(blocks)])
        return CacheChanges(serial, stored, evicted.tobytes())
