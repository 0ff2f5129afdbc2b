"""The routers that a worker serves, and which of them each open call belongs to."""

from collections.abc import Collection
from dataclasses import dataclass, field

from volery.protos.api.outputs import Output
from volery.protos.wire.channel import Channel
from volery.protos.wire.frames import Reply, Run, Step, Tokens, UpdateCall, Work


@dataclass(slots=True)
class _OpenCall:
    router: Channel
    choices_left: int = 1
    started: bool = False  # its first choice has had a token


@dataclass(slots=True)
class _Outgoing:
    """One router's part of a step."""

    outputs: list[Output] = field(default_factory=list)
    plain_tokens: list[Output] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)


class Connections:
    """There may be any number, as two routers overlap in an upgrade."""

    def __init__(self) -> None:
        self._backlogs: dict[Channel, int] = {}  # what waits in each router for this worker
        self._calls: dict[str, _OpenCall] = {}

    @property
    def routers(self) -> list[Channel]:
        return list(self._backlogs)

    @property
    def open_calls(self) -> Collection[str]:
        return self._calls.keys()

    @property
    def backlog(self) -> int:
        return sum(self._backlogs.values())

    def note(self, router: Channel, work: Work) -> None:
        self._backlogs[router] = work.backlog
        calls: list[Run | UpdateCall] = [*work.runs, *work.updates]
        for call in calls:
            self._calls[call.id] = _OpenCall(router)
        for request in work.requests:
            self._calls[request.id] = _OpenCall(router, len(request.unfinished()))
        for call_id in work.cancelled:
            self._calls.pop(call_id, None)

    def remove(self, router: Channel) -> list[str]:
        """Returns the calls that it had open."""
        self._backlogs.pop(router, None)
        orphans = [call_id for call_id, call in self._calls.items() if call.router is router]
        for call_id in orphans:
            del self._calls[call_id]
        return orphans

    def send(self, step: Step) -> None:
        """Each router gets its own outputs and replies, and all the rest."""
        outgoing = {router: _Outgoing() for router in self._backlogs}
        for output in step.outputs:
            if call := self._calls.get(output.request_id):
                if call.started and Tokens.can_hold(output):
                    outgoing[call.router].plain_tokens.append(output)
                    continue
                outgoing[call.router].outputs.append(output)
                call.started |= not output.index
                call.choices_left -= output.finish_reason is not None
                if output.error or not call.choices_left:
                    del self._calls[output.request_id]
        for reply in step.replies:
            if call := self._calls.pop(reply.id, None):
                outgoing[call.router].replies.append(reply)
        for router, own in outgoing.items():
            tokens = Tokens.of(own.plain_tokens)
            router.send(step._replace(outputs=own.outputs, replies=own.replies, tokens=tokens))
