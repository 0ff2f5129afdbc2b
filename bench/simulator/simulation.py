"""A cluster as discrete events: the real dispatcher, schedulers and block managers; no model."""

import heapq
import itertools
import random
from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from volery.bench.simulator.news import News
from volery.bench.simulator.outcomes import Outcome
from volery.bench.simulator.step_costs import StepCosts
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.request import Precedence
from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import Welcome
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Demand, Stage, Ticket
from volery.workers.engine.scheduling.batching import make_queue
from volery.workers.engine.scheduling.output import SchedulerOutput
from volery.workers.engine.scheduling.scheduler import Scheduler
from volery.workers.engine.scheduling.shares import FairShares
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence
from volery.workers.options import EngineOptions

JITTER = 0.05  # a step's time varies by up to this share
_ANSWER = -(2**31)  # every generated token; no prompt has it


@dataclass(frozen=True, kw_only=True)
class Hardware:
    speeds: Collection[float]  # one for each worker; `costs` are those of speed 1
    kv_tokens: int
    block_size: int
    step_tokens: int = 8192
    options: EngineOptions = field(default_factory=EngineOptions)  # for batching and max_running
    costs: StepCosts = field(default_factory=StepCosts)

    @property
    def num_blocks(self) -> int:
        return self.kv_tokens // self.block_size

    def fits(self, row: Row) -> bool:
        return row.input_length + row.output_length <= self.num_blocks * self.block_size

    def uncached_seconds(self, trace: Trace) -> float:
        """How long the trace would take at full capacity, with no cache hits."""
        limits = self.kv_tokens, self.options.max_running, self.step_tokens
        work = sum(self.costs.uncached(row, *limits) for row in trace.rows if self.fits(row))
        return work / sum(self.speeds)


class _Open(NamedTuple):
    ticket: Ticket
    outcome: Outcome
    router: int


class _Worker:
    def __init__(
        self, name: str, speed: float, hardware: Hardware, clock: Callable[[], float]
    ) -> None:
        options, size = hardware.options, hardware.block_size
        blocks = BlockManager(hardware.num_blocks, size)
        queue = make_queue(options, blocks, clock)
        shares = FairShares(clock, options.share_wait_s)
        self.scheduler = Scheduler(blocks, queue, options.max_running, hardware.step_tokens, shares)
        limits = ModelLimits(0, 2**31, blocks.num_blocks * size)
        self.about = Welcome(limits, {}, block_size=size, step_tokens=hardware.step_tokens)
        self.name, self.speed = name, speed
        self.inbox: list[Sequence] = []
        self.step: tuple[SchedulerOutput, float] | None = None  # with its seconds


class Simulation:
    """Each request enters a router at random. news.py says what `stale_s` delays."""

    def __init__(
        self, hardware: Hardware, *dispatchers: Dispatcher, seed: int = 0, stale_s: float = 0
    ) -> None:
        self.now = 0.0
        self._hardware, self._draws, self._entries = (
            hardware,
            random.Random(seed),
            random.Random(seed),
        )
        workers = [
            _Worker(f"w{i}", speed, hardware, lambda: self.now)
            for i, speed in enumerate(hardware.speeds)
        ]
        self.workers = {worker.name: worker for worker in workers}
        self._dispatchers = dispatchers
        self._news = News(dispatchers, {x.name: x.about for x in workers}, stale_s)
        self._step_ends: list[tuple[float, int, _Worker]] = []
        self._order = itertools.count()
        self._woken: list[_Worker] = []
        self._open: dict[Sequence, _Open] = {}

    def run(
        self,
        trace: Trace,
        concurrency: int | None = None,
        progress: Callable[[int], object] = lambda count: None,
    ) -> list[Outcome]:
        """With `concurrency`, a request is sent as soon as fewer are open, whatever its time."""
        outcomes, start = [], self.now
        for number, row in enumerate(trace.rows):
            if concurrency:
                while len(self._open) >= concurrency:
                    self._end_step()
            else:
                while self._step_ends and self._step_ends[0][0] <= start + row.seconds:
                    self._end_step()
                self.now = start + row.seconds
            outcomes.append(self._arrive(row, trace.block_size))
            progress(number + 1)
        while self._open:
            self._end_step()
        return outcomes

    def _arrive(self, row: Row, trace_block_size: int) -> Outcome:
        outcome = Outcome(row, self.now)
        if not self._hardware.fits(row):
            return outcome
        sequence = Sequence(prompt_of(row, trace_block_size), row.output_length)
        hashes = reusable_hashes(b"", sequence.token_ids, self._hardware.block_size)
        ticket = ticket_of(row, hashes, self._hardware.block_size)
        ticket.notify = lambda _: self._deliver(sequence)
        router = self._entries.randrange(len(self._dispatchers))
        self._open[sequence] = _Open(ticket, outcome, router)
        self._news.deliver(self.now)
        self._dispatchers[router].submit(ticket)
        if not ticket.refusal:
            self._news.note_booking(router, ticket.assignment.worker_id, self.now)
        self._wake()
        return outcome

    def _deliver(self, sequence: Sequence) -> None:
        ticket, outcome, router = self._open[sequence]
        if ticket.refusal:
            del self._open[sequence]
            return
        outcome.worker = ticket.assignment.worker_id
        sequence.ordered, sequence.pinned_blocks = ticket.round.ordered, ticket.round.pinned_blocks
        sequence.precedence = Precedence(str(router), ticket.round.precedence)
        sequence.owner, sequence.has_tenant = ticket.demand.tenant, bool(ticket.demand.tenant)
        self._woken.append(worker := self.workers[ticket.assignment.worker_id])
        worker.inbox.append(sequence)

    def _wake(self) -> None:
        while self._woken:
            if not (worker := self._woken.pop()).step:
                self._begin_step(worker)

    def _begin_step(self, worker: _Worker) -> None:
        for sequence in worker.inbox:
            worker.scheduler.add(sequence)
        worker.inbox.clear()
        worker.step = None
        if (work := worker.scheduler.schedule()).chunks:
            seconds = self._hardware.costs.step(work)
            seconds *= (1 + JITTER * (2 * self._draws.random() - 1)) / worker.speed
            worker.step = work, seconds
            heapq.heappush(self._step_ends, (self.now + seconds, next(self._order), worker))

    def _end_step(self) -> None:
        """As on a real worker, the next step has begun before the router hears of this one."""
        if not self._step_ends:  # what is open waits in a router, for news that is on its way
            self.now = self._news.next_due
            self._news.deliver(self.now)
            self._wake()
            return
        self.now, _, worker = heapq.heappop(self._step_ends)
        assert worker.step
        scheduler, (work, seconds) = worker.scheduler, worker.step
        sampled = [chunk for chunk in work.chunks if chunk.samples]
        scheduler.update(work, {chunk.sequence: [_ANSWER] for chunk in sampled}, seconds)
        concerned = set()
        for chunk in sampled:
            ticket, outcome, router = self._open[sequence := chunk.sequence]
            if chunk.end == sequence.num_prompt_tokens:
                assert ticket.stage is Stage.SENT
                outcome.first_token, outcome.cached_tokens = (
                    self.now,
                    sequence.num_cached_tokens or 0,
                )
                self._dispatchers[router].start(ticket)
                concerned.add(router)
            if chunk.end + 1 == sequence.max_length:
                scheduler.remove(sequence)
                del self._open[sequence]
                outcome.ended = self.now
                self._dispatchers[router].end(ticket)
                concerned.add(router)
        changes, load = scheduler.blocks.changes.take(), scheduler.usage()
        self._begin_step(worker)
        self._news.note_step(worker.name, changes, load, concerned, self.now)
        self._wake()


def ticket_of(row: Row, hashes: list[int], block_size: int) -> Ticket:
    demand = Demand(
        prompt_tokens=row.input_length,
        max_tokens=row.output_length,
        hashes=hashes,
        block_size=block_size,
        tenant=row.tenant,
    )
    return Ticket(demand, row.bid)


def prompt_of(row: Row, block_size: int) -> "array[int]":
    """A block's tokens are all its id."""
    tokens = array("i")
    for block in row.blocks:
        tokens += array("i", [block]) * block_size
    return tokens[: row.input_length]


def pooled_hit_rate(trace: Trace, hardware: Hardware) -> float:
    """That of one cache as large as all the workers', which takes the requests one at a time."""
    blocks = BlockManager(hardware.num_blocks * len(hardware.speeds), hardware.block_size)
    rows, cached = [row for row in trace.rows if hardware.fits(row)], 0
    for row in rows:
        sequence = Sequence(prompt_of(row, trace.block_size), 0)
        blocks.admit(sequence)
        cached += sequence.num_computed
        sequence.num_computed = row.input_length
        blocks.release(sequence)
    return cached / sum(row.input_length for row in rows)
