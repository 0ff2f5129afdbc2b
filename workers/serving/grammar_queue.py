"""Hands a worker's requests to its engine, each once its grammar is ready.

Grammars are tried and compiled on other threads, so the running batch never waits for one. A
request whose round had bids keeps its place meanwhile: those behind it wait too, for up to HOLD_S.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from volery.protos.api.errors import Exhausted, InvalidRequest
from volery.protos.api.request import Request
from volery.workers.engine.grammar import Grammars, Matcher, is_constrained
from volery.workers.engine.grammar.compiler import Source
from volery.workers.serving.loop import Ready

HOLD_S = 0.5
MAX_WAITING = 1024  # requests of one tenant that wait for their grammars


@dataclass(eq=False)
class _Compile:
    source: Source
    request_ids: set[str] = field(default_factory=set)  # that wait for it


@dataclass
class _Held:
    request: Request
    stalls_at: float = 0  # on the event loop's clock
    matcher: Matcher | None = None
    compile: _Compile | None = None  # until it has ended


class _TrialQueue:
    """Tenants take turns. Each one's oldest and newest alternate, so that a burst of slow grammars
    does not hold up a caller who comes after it, even where all callers are one tenant."""

    def __init__(self) -> None:
        self._tenants: dict[str, tuple[deque[_Compile], bool]] = {}  # and if the newest is next
        self._count = asyncio.Semaphore(0)

    def put(self, compile: _Compile) -> None:
        self._tenants.setdefault(compile.source.tenant, (deque(), False))[0].append(compile)
        self._count.release()

    async def get(self) -> _Compile:
        await self._count.acquire()
        waiting, newest = self._tenants.pop(tenant := next(iter(self._tenants)))
        compile = waiting.pop() if newest else waiting.popleft()
        if waiting:
            self._tenants[tenant] = waiting, not newest
        return compile


class GrammarQueue:
    """Use it on the event loop. With no `grammars`, the worker has no engine."""

    def __init__(
        self,
        grammars: Grammars | None,
        submit: Callable[[list[Ready]], None],
        refuse: Callable[[str, Exception], None],
    ) -> None:
        self._grammars, self._submit, self._refuse = grammars, submit, refuse
        self._sandboxes = grammars.sandboxes if grammars else []
        self._held: dict[str, _Held] = {}  # oldest first
        self._compiles: dict[bytes, _Compile] = {}
        self._num_waiting: Counter[str] = Counter()  # by tenant
        self._queues = [_TrialQueue() for _ in self._sandboxes]
        # Not the event loop's own threads, which pipelines' requests need.
        self._threads = ThreadPoolExecutor(thread_name_prefix="grammar")
        self._tasks: list[asyncio.Task[None]] = []
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """The first sandbox starts right away, or the first grammar would outlast its hold."""
        if grammars := self._grammars:
            numbers = range(len(self._sandboxes))
            self._tasks = [asyncio.create_task(self._try(grammars, number)) for number in numbers]
            if grammars.tokenizer:
                self._threads.submit(self._sandboxes[0].start)

    def close(self) -> None:
        self._held.clear()
        for task in self._tasks:
            task.cancel()
        self._threads.shutdown(wait=False)
        for sandbox in self._sandboxes:
            sandbox.close()

    def accept(self, requests: Iterable[Request], cancelled: Collection[str]) -> None:
        """The cancellations apply last."""
        for request in requests:
            try:
                self._held[request.id] = self._hold(request)
            except (InvalidRequest, Exhausted) as error:
                self._refuse(request.id, error)
        for request_id in cancelled:
            if (held := self._held.pop(request_id, None)) and held.compile:
                held.compile.request_ids.discard(request_id)
                self._num_waiting[held.request.tenant] -= 1
        self._release()

    def stalled(self) -> list[Request]:
        """Those that have waited for over HOLD_S. A router sends other requests past them."""
        now = asyncio.get_running_loop().time()
        return [x.request for x in self._held.values() if x.compile and x.stalls_at <= now]

    def _hold(self, request: Request) -> _Held:
        if not (self._grammars and is_constrained(request)):
            return _Held(request)
        source = self._grammars.source(request)
        if matcher := self._grammars.cached(source):
            return _Held(request, matcher=matcher)
        if self._num_waiting[request.tenant] >= MAX_WAITING:
            raise Exhausted(f"the tenant has {MAX_WAITING:,} requests that wait for their grammars")
        self._num_waiting[request.tenant] += 1
        if not (compile := self._compiles.get(source.key)):
            compile = self._compiles[source.key] = _Compile(source)
            self._queues[0].put(compile)
        compile.request_ids.add(request.id)
        return _Held(request, asyncio.get_running_loop().time() + HOLD_S, compile=compile)

    def _release(self) -> None:
        """All that are ready go together, up to the first that holds its place."""
        events, ready = asyncio.get_running_loop(), []
        if self._timer:
            self._timer.cancel()
        for held in self._held.values():
            if not held.compile:
                ready.append(Ready(held.request, held.matcher))
            elif held.request.ordered and held.stalls_at > events.time():
                self._timer = events.call_at(held.stalls_at, self._release)
                break
        for request, _ in ready:
            del self._held[request.id]
        if ready:
            self._submit(ready)

    async def _try(self, grammars: Grammars, number: int) -> None:
        """Feeds one sandbox."""
        while True:
            compile = await self._queues[number].get()
            outcome: Matcher | Exception | None = None
            if compile.request_ids:
                attempt = self._threads.submit(
                    grammars.attempt, compile.source, self._sandboxes[number]
                )
                try:
                    outcome = await asyncio.wrap_future(attempt)
                except Exception as error:
                    outcome = error
            if outcome is None and compile.request_ids:
                self._queues[number + 1].put(compile)
            else:
                self._finish(compile, outcome)

    def _finish(self, compile: _Compile, outcome: Matcher | Exception | None) -> None:
        del self._compiles[compile.source.key]
        for request_id in compile.request_ids & self._held.keys():
            self._num_waiting[compile.source.tenant] -= 1
            if isinstance(outcome, Exception):
                del self._held[request_id]
                self._refuse(request_id, outcome)
            else:
                self._held[request_id].matcher, self._held[request_id].compile = outcome, None
        self._release()
