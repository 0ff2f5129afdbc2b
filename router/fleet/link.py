"""The router's end of the channel to one worker."""

import asyncio
import secrets
import time
from collections import deque
from typing import Any, NamedTuple

from volery.protos.api.errors import Unavailable
from volery.protos.api.outputs import Output
from volery.protos.api.request import Precedence, Request
from volery.protos.pipeline.messages import PipelineResult, PipelineState
from volery.protos.wire.channel import HEARTBEAT_S, Channel
from volery.protos.wire.frames import (
    BadFrame,
    Booked,
    Endpoint,
    Reply,
    Run,
    Step,
    UpdateAction,
    UpdateCall,
    Welcome,
    Work,
    WorkerState,
)
from volery.router.fleet.attempt import Attempt
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Stage, Ticket
from volery.router.scheduling.worker_view import WorkerView
from volery.router.streams import Stream

_FRAME_BYTES = 4 << 20  # about: packing a frame holds up the event loop

_NOTHING_BOOKED = Booked()

Item = Request | Run | UpdateCall | str  # a string cancels the call with that id


class WorkerLost(Unavailable):
    def __init__(self, worker_id: str, state: WorkerState) -> None:
        super().__init__(f"worker {worker_id} was lost")
        self.state = state  # the last that it reported


class _Generating(NamedTuple):
    stream: Stream
    ticket: Ticket
    attempt: Attempt


class _Awaited(NamedTuple):
    waiter: asyncio.Future[Reply]
    ticket: Ticket | None  # of a pipeline request


class WorkerLink:
    def __init__(
        self, worker_id: str, channel: Channel, welcome: Welcome, dispatcher: Dispatcher
    ) -> None:
        self.id = worker_id
        self.about = welcome
        self.view = WorkerView(worker_id, welcome, dispatcher.index)
        self._dispatcher = dispatcher
        self._channel = channel
        self._streams: dict[str, _Generating] = {}
        self._calls: dict[str, _Awaited] = {}
        self._unsent: deque[tuple[Item, int]] = deque()  # each with its size
        self.broken = False
        self._heard_at = time.monotonic()
        self._state: WorkerState = "serving"
        self.output_tokens = 0
        self.token_gaps: deque[float] = deque(maxlen=1024)  # in seconds, one for each step
        self._tokens_at = 0.0
        self._name = secrets.token_hex(4)  # by which the worker tells this router from others
        self._send_is_due = False
        self._told = Booked()

    @classmethod
    async def connect(cls, endpoint: Endpoint, dispatcher: Dispatcher) -> "WorkerLink":
        """Raises OSError if the worker cannot be reached, or turns the router away."""
        channel = await Channel.dial(endpoint, dispatcher.options.heartbeat_limit_s)
        try:
            return cls(endpoint.id, channel, await channel.receive(Welcome), dispatcher)
        except BaseException:
            channel.close()
            raise

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._heard_at > 2 * HEARTBEAT_S

    def precedence(self, ticket: Ticket) -> Precedence:
        return Precedence(self._name, ticket.round.precedence, ticket.round.number)

    async def generate(
        self, request: Request, stream: Stream, ticket: Ticket, attempt: Attempt
    ) -> None:
        """Returns when the stream has ended. Raises WorkerLost."""
        self._streams[request.id] = _Generating(stream, ticket, attempt)
        try:
            await self._attempt(attempt, request, _size(request))
        finally:
            self._streams.pop(request.id, None)

    async def run(self, run: Run, ticket: Ticket, attempt: Attempt) -> PipelineResult:
        outputs, timings, versions, tokens, ended_ago = await self._attempt(
            attempt, run, 8 * ticket.demand.prompt_tokens, ticket
        )
        attempt.node_ends = {node: attempt.ended_at - x for node, x in ended_ago.items()}
        return PipelineResult(
            outputs, timings=timings, catalogues=versions, tokens=tokens, worker=self.id
        )

    async def update(self, action: UpdateAction, *arguments: Any, size: int = 0) -> Any:
        return await self._call(UpdateCall(secrets.token_hex(8), action, arguments), size)

    async def commit(self) -> None:
        states = await self.update("commit")
        self._note_pipelines({name: PipelineState.of(*fields) for name, fields in states.items()})

    def close(self) -> None:
        """Makes `relay` end."""
        self._channel.close()

    async def relay(self) -> None:
        """Pass outputs to their streams until the link breaks, then tell those who wait."""
        heartbeat = asyncio.create_task(self._beat())
        try:
            while True:
                self._take(await self._channel.receive(Step))
        except (TypeError, ValueError, LookupError) as error:
            raise BadFrame(f"a frame's fields: {type(error).__name__}") from error
        finally:
            self.broken = True
            heartbeat.cancel()
            self._channel.close()
            for waiter, _ in self._calls.values():
                if not waiter.done():
                    waiter.set_exception(self._lost())

    def _take(self, step: Step) -> None:
        for changes in step.cache:
            if not self.view.caches[changes.place].apply(changes):
                self._channel.send(Work(wants_snapshot=True, booked=self._told))
        if count := len(step.tokens.token_ids) + len(step.outputs):
            self.output_tokens += count
            before, self._tokens_at = self._tokens_at, time.monotonic()
            if step.tokens.token_ids or any(map(self._goes_on, step.outputs)):
                self.token_gaps.append((self._tokens_at - before) / max(step.steps, 1))
        for request_id, token_id, text in zip(*step.tokens, strict=True):
            if entry := self._streams.get(request_id):
                entry.stream.put_token(token_id, text)
        for output in step.outputs:
            if entry := self._streams.get(output.request_id):
                stream, ticket, attempt = entry
                stream.put(output)
                if not (attempt.first_token_at or output.error):
                    attempt.first_token_at, attempt.waited_s = time.monotonic(), output.waited_s
                if stream.ended:
                    self._end(output.request_id)
                elif ticket.stage is Stage.SENT:
                    self._dispatcher.start(ticket)
        for reply in step.replies:
            waiter, run = self._calls.get(reply.id, (None, None))
            if run:
                self._dispatcher.end(run)
            if waiter and not waiter.done():
                waiter.set_result(reply)
        if step.pipelines is not None:
            self._note_pipelines(step.pipelines)
        self._state, self._heard_at = step.state, time.monotonic()
        if step.state == "draining" and self.view.open and not self.view.draining:
            self._dispatcher.drain(self.view)
        self.view.note_others(step.others or _NOTHING_BOOKED)
        if step.state in ("serving", "draining"):
            self._dispatcher.report(self.view, step.load)
        if step.others is not None and self.view.booked != self._told:
            self._send_soon()  # the worker passes it on to its other routers

    def _note_pipelines(self, states: dict[str, PipelineState]) -> None:
        self.about.pipelines.clear()
        self.about.pipelines.update(states)

    def _goes_on(self, output: Output) -> bool:
        entry = self._streams.get(output.request_id)
        return bool(entry and entry.ticket.stage is Stage.RUNNING)

    async def _attempt(
        self, attempt: Attempt, call: Request | Run, size: int, ticket: Ticket | None = None
    ) -> Any:
        try:
            return await self._call(call, size, ticket)
        except WorkerLost:
            attempt.lost = True
            raise
        finally:
            attempt.ended_at = time.monotonic()

    async def _call(
        self, call: Request | Run | UpdateCall, size: int = 0, ticket: Ticket | None = None
    ) -> Any:
        if self.broken:
            raise self._lost()
        waiter = asyncio.get_running_loop().create_future()
        self._calls[call.id] = _Awaited(waiter, ticket)
        self._send_soon(call, size)
        try:
            return (await waiter).unwrap()
        except asyncio.CancelledError:
            self._send_soon(call.id)
            raise
        finally:
            del self._calls[call.id]

    def _lost(self) -> WorkerLost:
        return WorkerLost(self.id, self._state)

    def _end(self, request_id: str) -> None:
        stream, ticket, _ = self._streams.pop(request_id)
        self._dispatcher.end(ticket)
        if stream.error:  # it may be the router's own
            self._send_soon(request_id)
        if not (waiter := self._calls[request_id].waiter).done():
            waiter.set_result(Reply(request_id, None))

    def _send_soon(self, item: Item | None = None, size: int = 0) -> None:
        """All that one turn of the event loop brings goes out as one frame, unless it is large."""
        if not self._send_is_due:
            self._send_is_due = True
            asyncio.get_running_loop().call_soon(self._send)
        if item is not None:
            self._unsent.append((item, size))

    def _send(self) -> None:
        unsent, room = [], _FRAME_BYTES
        while self._unsent and room > 0:
            item, size = self._unsent.popleft()
            unsent.append(item)
            room -= size
        self._send_is_due, self._told = False, self.view.booked
        if self._unsent:
            self._send_soon()
        work = Work(
            requests=[x for x in unsent if isinstance(x, Request)],
            cancelled=[x for x in unsent if isinstance(x, str)],
            runs=[x for x in unsent if isinstance(x, Run)],
            updates=[x for x in unsent if isinstance(x, UpdateCall)],
            booked=self._told,
            bequests=self.view.bequests,
        )
        self.view.bequests = []
        self._channel.send(work)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send()


def _size(request: Request) -> int:
    tools = request.form.tools if request.form else ()
    return 4 * len(request.prompt_ids) + request.params.size + sum(len(x) for _, x in tools)
