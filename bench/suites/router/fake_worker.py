"""A worker with no model, which speaks the real channel. It shows what the router itself costs."""

import asyncio
import itertools
import os
from collections.abc import Sequence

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


class FakeWorker:
    """A first token comes at once. After that each request gets one token in each step."""

    def __init__(self, step_s: float) -> None:
        self._step_s = step_s
        self._words = itertools.cycle(f" {word}" for word in _TEXT.split(" "))

    async def start(self) -> Endpoint:
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return Endpoint("fake", "127.0.0.1", self._listener.sockets[0].getsockname()[1], "")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        router, limits = Channel(reader, writer), ModelLimits(1 << 20, 1 << 20, 1 << 24)
        await router.receive(Hello)
        router.send(Welcome(limits, {}, block_size=16, step_tokens=8192, pid=os.getpid()))
        router.send(Step((), Load(), cache=CacheChanges(0, b"", whole=True)))
        left: dict[str, int] = {}  # tokens, by request
        stepping = asyncio.create_task(self._keep_stepping(router, left))
        try:
            while True:
                work = await router.receive(Work)
                left |= {x.id: x.params.max_tokens or 1 for x in work.requests}
                self._step(router, left, [request.id for request in work.requests], first=True)
                for request_id in work.cancelled:
                    left.pop(request_id, None)
        except ConnectionError:
            stepping.cancel()

    async def _keep_stepping(self, router: Channel, left: dict[str, int]) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            start = clock()
            self._step(router, left, list(left))
            await asyncio.sleep(min(self._step_s, HEARTBEAT_S) - (clock() - start))

    def _step(
        self, router: Channel, left: dict[str, int], request_ids: Sequence[str], first: bool = False
    ) -> None:
        outputs, plain = [], []
        for request_id in request_ids:
            if more := left.pop(request_id) - 1:
                left[request_id] = more
            if first or not more:
                reason: FinishReason | None = None if more else "length"
                outputs.append(Output(request_id, 0, next(self._words), [7], reason))
            else:
                plain.append(request_id)
        tokens = Tokens(plain, [7] * len(plain), list(itertools.islice(self._words, len(plain))))
        router.send(Step(outputs, Load(running=len(left)), tokens=tokens))
