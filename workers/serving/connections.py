"""The routers that a worker serves, which of them each open call belongs to, and when each is told.

A lone router gets a frame for each step. With several, that would cost every router every worker's
steps. So what is not urgent gathers for a while, which grows with the number of routers.
"""

import asyncio
import operator
from collections.abc import Collection
from dataclasses import dataclass, field

from volery.protos.api.outputs import Output
from volery.protos.wire.channel import Channel
from volery.protos.wire.frames import (
    Booked,
    CacheChanges,
    Load,
    Reply,
    Run,
    Step,
    Tokens,
    UpdateCall,
    Work,
)


def gather_s(routers: int) -> float:
    return min(0.005 * (routers - 1), 0.2)


@dataclass(slots=True)
class _Unsent:
    outputs: list[Output] = field(default_factory=list)
    plain_tokens: list[Output] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    cache: list[CacheChanges] = field(default_factory=list)
    steps: int = 0  # that had tokens for this router


@dataclass(slots=True, eq=False)
class _Router:
    booked: Booked = field(default_factory=Booked)
    unsent: _Unsent = field(default_factory=_Unsent)


@dataclass(slots=True)
class _OpenCall:
    router: _Router
    choices_left: int = 1
    started: bool = False  # its first choice has had a token


class Connections:
    def __init__(self) -> None:
        self.booked = Booked()  # by all the routers together
        self._routers: dict[Channel, _Router] = {}
        self._calls: dict[str, _OpenCall] = {}
        self._latest = Step((), Load())
        self._timer: asyncio.TimerHandle | None = None

    @property
    def routers(self) -> list[Channel]:
        return list(self._routers)

    @property
    def open_calls(self) -> Collection[str]:
        return self._calls.keys()

    def send_snapshot(self, channel: Channel, snapshot: list[CacheChanges]) -> None:
        router = self._routers.setdefault(channel, _Router())
        router.unsent.cache = snapshot
        self._send(channel, router)

    def note(self, channel: Channel, work: Work) -> None:
        self._book(router := self._routers[channel], work.booked)
        calls: list[Run | UpdateCall] = [*work.runs, *work.updates]
        for call in calls:
            self._calls[call.id] = _OpenCall(router)
        for request in work.requests:
            self._calls[request.id] = _OpenCall(router, len(request.unfinished()))
        for call_id in work.cancelled:
            self._calls.pop(call_id, None)

    def remove(self, channel: Channel) -> list[str]:
        """Returns the calls that it had open."""
        if router := self._routers.pop(channel, None):
            self._book(router, Booked())
        orphans = [call_id for call_id, call in self._calls.items() if call.router is router]
        for call_id in orphans:
            del self._calls[call_id]
        return orphans

    def send(self, step: Step) -> None:
        """Each router gets its own outputs and replies, and all the rest."""
        is_news = step.pipelines is not None or step.state != self._latest.state
        self._latest, served, in_full = step, set(), set()
        for output in step.outputs:
            if call := self._calls.get(output.request_id):
                served.add(call.router)
                unsent = call.router.unsent
                if call.started and Tokens.can_hold(output) and output.request_id not in in_full:
                    unsent.plain_tokens.append(output)
                    continue
                in_full.add(output.request_id)  # a router reads a frame's plain tokens first
                unsent.outputs.append(output)
                call.started |= not output.index
                call.choices_left -= output.finish_reason is not None
                if output.error or not call.choices_left:
                    del self._calls[output.request_id]
        for reply in step.replies:
            if call := self._calls.pop(reply.id, None):
                call.router.unsent.replies.append(reply)
        for channel, router in self._routers.items():
            router.unsent.cache += step.cache
            router.unsent.steps += router in served
            if len(self._routers) == 1 or is_news or router.unsent.outputs or router.unsent.replies:
                self._send(channel, router)
        self._latest = step._replace(pipelines=None)
        self._send_all_soon()

    def _book(self, router: _Router, booked: Booked) -> None:
        if booked != router.booked:
            others = map(operator.sub, self.booked, router.booked)
            self.booked, router.booked = Booked(*map(operator.add, others, booked)), booked
            self._send_all_soon()

    def _send_all_soon(self) -> None:
        if len(self._routers) > 1 and not self._timer:
            delay_s = gather_s(len(self._routers))
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._send_all)

    def _send_all(self) -> None:
        self._timer = None
        for channel, router in self._routers.items():
            self._send(channel, router)

    def _send(self, channel: Channel, router: _Router) -> None:
        own, router.unsent = router.unsent, _Unsent()
        others = Booked(*map(operator.sub, self.booked, router.booked))
        channel.send(
            self._latest._replace(
                outputs=own.outputs,
                replies=own.replies,
                cache=own.cache,
                tokens=Tokens.of(own.plain_tokens),
                steps=own.steps,
                others=others if len(self._routers) > 1 else None,
            )
        )
