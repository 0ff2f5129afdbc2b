"""What the router knows of one worker: its cache, its speed, and the requests placed on it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from volery.protos.wire.frames import Load, Welcome
from volery.router.scheduling.index import PrefixIndex, WorkerIndex
from volery.router.scheduling.worker_queue import WorkerQueue

# Most answers end well before `max_tokens`, so no more than this is expected of one.
USUAL_OUTPUT_TOKENS = 256


class Stage(Enum):
    QUEUED = auto()  # in the router
    SENT = auto()  # at the worker, with no token yet
    RUNNING = auto()
    ENDED = auto()


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket:
    """A request, as placement and the rounds see it."""

    prompt_tokens: int  # an estimate, for a pipeline
    max_tokens: int | None = 0
    choices: int = 1
    hashes: Sequence[int] = ()  # of the blocks that may come from a cache
    block_size: int = 1
    pipeline: str = ""  # empty for generation
    tenant: str = ""
    batch: str = ""  # names the HTTP request that it is one prompt of
    bid: int = 0  # in micro-credits
    notify: Callable[["Ticket"], object] = id  # told when it is sent, or refused
    on_start: Callable[[], object] = int  # told of its first token
    urgent: bool = False  # it has had its round on a worker that was lost, so it goes at once

    stage: Stage = Stage.ENDED
    worker: "Desk" = None  # type: ignore[assignment]  # set when it is placed
    uncached_tokens: int = 0  # as expected when it was placed
    arrival: int = 0
    refusal: Exception | None = None

    # Set when its round closes.
    round: int = 0
    round_size: int = 0
    place: int = 0  # from 1
    payment: int = 0
    ordered: bool = False  # someone in its round bid, so the worker must keep the order
    pinned_blocks: int = 0

    def moved(self, tokens_done: int) -> "Ticket":
        return Ticket(
            prompt_tokens=self.prompt_tokens + tokens_done,
            max_tokens=self.max_tokens and max(self.max_tokens - tokens_done, 0),
            choices=self.choices,
            hashes=self.hashes,
            block_size=self.block_size,
            pipeline=self.pipeline,
            tenant=self.tenant,
            batch=self.batch,
            urgent=True,
        )

    def fitting(self, workers: Iterable["Desk"]) -> list["Desk"]:
        if self.pipeline:
            return [worker for worker in workers if self.pipeline in worker.about.pipelines]
        length = self.prompt_tokens + (self.max_tokens or 1)
        return [worker for worker in workers if length <= worker.max_length]

    @property
    def owner(self) -> str:
        """Owners take places in a round in turn. Lone requests with no tenant count as one."""
        return self.tenant or self.batch

    @property
    def output_tokens(self) -> int:
        if self.max_tokens is None:
            return self.choices * USUAL_OUTPUT_TOKENS
        return self.choices * min(self.max_tokens, USUAL_OUTPUT_TOKENS)

    @property
    def work_tokens(self) -> int:
        return self.uncached_tokens + self.output_tokens


class WorkerView:
    """Generation and pipelines have a lane each, as the worker runs them side by side."""

    def __init__(self, worker_id: str, about: Welcome, index: PrefixIndex) -> None:
        self.id, self.about = worker_id, about
        self.max_length = about.limits.max_length
        self.open = False  # to new requests
        self.draining = False  # it gets work only if no other worker can take it
        self.load = Load()  # as the worker last reported it
        self.speed = 0.0
        self.cache = WorkerIndex(index)
        self.slot = self.cache.slot
        self.generation, self.pipelines = WorkerQueue(), WorkerQueue()
        self.num_in_flight = 0  # choices and pipeline requests, from placement to their end
        self.open_tokens = 0  # the work that they still need
        self._begun_tokens = 0  # of a prompt that is part done, and already taken off
        self.recent_tokens = 0.0  # all the work placed here, fading

    @property
    def num_queued(self) -> int:
        return len(self.generation) + len(self.pipelines)

    def report(self, load: Load) -> None:
        self.load, self.speed = load, load.tokens_per_s
        self._count_begun(load.prefilled_tokens)

    def queue_for(self, ticket: Ticket) -> WorkerQueue:
        return self.pipelines if ticket.pipeline else self.generation

    def uncached_tokens(self, ticket: Ticket) -> int:
        return max(ticket.prompt_tokens - self.cache.match(ticket.hashes) * ticket.block_size, 1)

    def wants_round(self, queue: WorkerQueue) -> bool:
        if queue is self.generation:
            tokens = self._begun_tokens + self.load.stalled_tokens
            return queue.runs_low(self.about.step_tokens, tokens, self.load.stalled_sequences)
        running = next(iter(queue.sent), None)  # a pipeline does not say when it starts
        return queue.runs_low(self.about.step_tokens, running.uncached_tokens if running else 0)

    def take(self, ticket: Ticket) -> None:
        ticket.worker, ticket.stage = self, Stage.QUEUED
        ticket.uncached_tokens = self.uncached_tokens(ticket)
        self.cache.expected.add(self.slot, ticket.hashes)
        self.queue_for(ticket).add(ticket)
        self.num_in_flight += ticket.choices
        self.open_tokens += ticket.work_tokens
        self.recent_tokens += ticket.work_tokens

    def start(self, ticket: Ticket) -> None:
        """Its prompt is computed, and the worker has reported the blocks."""
        ticket.stage = Stage.RUNNING
        self.cache.expected.remove(self.slot, ticket.hashes)
        self.queue_for(ticket).remove(ticket)
        self.open_tokens -= ticket.uncached_tokens
        self._count_begun(self._begun_tokens)

    def drop(self, ticket: Ticket) -> None:
        if ticket.stage is Stage.QUEUED:
            self.recent_tokens = max(self.recent_tokens - ticket.work_tokens, 0)
        else:
            self.queue_for(ticket).count_at_worker(ticket, -1)
        if ticket.stage is not Stage.RUNNING:
            self.start(ticket)
        ticket.stage = Stage.ENDED
        self.num_in_flight -= ticket.choices
        self.open_tokens -= ticket.output_tokens

    def _count_begun(self, tokens: int) -> None:
        tokens = min(tokens, self.generation.sent_tokens)  # the prompt may be another router's
        self.open_tokens -= tokens - self._begun_tokens
        self._begun_tokens = tokens
