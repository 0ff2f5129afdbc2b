"""A request, as placement and the rounds see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from volery.protos.api.request import KvPeer

# Most answers end well before `max_tokens`, so no more than this is expected of one.
USUAL_OUTPUT_TOKENS = 256


class Stage(Enum):
    QUEUED = auto()  # in the router
    SENT = auto()  # at the worker, with no token yet
    RUNNING = auto()
    ENDED = auto()


class Demand(NamedTuple):
    """What a request needs from a worker, and who asks."""

    prompt_tokens: int  # an estimate, for a pipeline
    max_tokens: int | None = 0
    choices: int = 1
    hashes: Sequence[int] = ()  # of the blocks that may come from a cache
    block_size: int = 1
    pipeline: str = ""  # empty for generation
    tenant: str = ""
    batch: str = ""  # names the HTTP request that it is one prompt of
    adapter: str = ""  # its digest
    background: bool = False  # it yields to the requests that are not

    @property
    def owner(self) -> str:
        """Owners take places in a round in turn. Lone requests with no tenant count as one."""
        return self.tenant or self.batch

    @property
    def output_tokens(self) -> int:
        if self.max_tokens is None:
            return self.choices * USUAL_OUTPUT_TOKENS
        return self.choices * min(self.max_tokens, USUAL_OUTPUT_TOKENS)

    def after(self, tokens_done: int) -> "Demand":
        return self._replace(
            prompt_tokens=self.prompt_tokens + tokens_done,
            max_tokens=self.max_tokens and max(self.max_tokens - tokens_done, 0),
        )


class Assignment(NamedTuple):
    """Where placement has put it."""

    worker_id: str = ""
    slot: int = 0  # the worker's number in the prefix index
    uncached_tokens: int = 0  # as expected at the time
    arrival: int = 0  # counts the requests that the dispatcher has been given
    peer: KvPeer | None = None  # that the worker should fetch the prefix from
    follows: bool = False  # its hit has yet to be computed, for a request ahead of it


class RoundResult(NamedTuple):
    """What it got when its round closed."""

    number: int = 0  # from 1
    size: int = 0
    place: int = 0  # from 1
    payment: int = 0
    ordered: bool = False  # the worker must keep the order
    pinned_blocks: int = 0
    precedence: int = 0  # the highest bid from its place to the round's end, or BACKGROUND_BID


def _do_nothing(*_: object) -> None:
    pass


@dataclass(eq=False, slots=True)
class Ticket:
    """Its holder sets the first five fields before submitting it, and the dispatcher the rest."""

    demand: Demand
    bid: int = 0  # in micro-credits
    urgent: bool = False  # it has had its round on a worker that was lost, so it goes at once
    notify: Callable[["Ticket"], object] = _do_nothing  # told when it is sent, or refused
    on_start: Callable[[], object] = _do_nothing  # told of its first token

    stage: Stage = Stage.ENDED
    assignment: Assignment = field(default_factory=Assignment)
    round: RoundResult = field(default_factory=RoundResult)
    refusal: Exception | None = None

    @property
    def work_tokens(self) -> int:
        return self.assignment.uncached_tokens + self.demand.output_tokens
