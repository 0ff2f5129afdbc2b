"""A cluster as discrete events: the real dispatcher, schedulers and block managers; no model."""

import heapq
import itertools
import random
from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from volery.bench.simulator.outcomes import Outcome
from volery.bench.simulator.step_costs import StepCosts
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import CacheChanges, Welcome
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.index import PrefixIndex
from volery.router.scheduling.ticket import Demand, Stage, Ticket
from volery.router.scheduling.worker_view import WorkerView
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


class _Worker:
    def __init__(
        self,
        name: str,
        speed: float,
        hardware: Hardware,
        index: PrefixIndex,
        clock: Callable[[], float],
    ) -> None:
        options, size = hardware.options, hardware.block_size
        blocks = BlockManager(hardware.num_blocks, size)
        queue = make_queue(options, blocks, clock)
        shares = FairShares(clock, options.share_wait_s)
        self.scheduler = Scheduler(blocks, queue, options.max_running, hardware.step_tokens, shares)
        limits = ModelLimits(0, 2**31, blocks.num_blocks * size)
        about = Welcome(limits, {}, block_size=size, step_tokens=hardware.step_tokens)
        self.view, self.speed = WorkerView(name, about, index), speed
        self.view.cache.apply(CacheChanges(0, b"", whole=True))
        self.inbox: list[Sequence] = []
        self.step: tuple[SchedulerOutput, float] | None = None  # with its seconds


class Simulation:
    def __init__(self, hardware: Hardware, dispatcher: Dispatcher, seed: int = 0) -> None:
        self.now = 0.0
        self.dispatcher = dispatcher
        self._hardware, self._draws = hardware, random.Random(seed)
        workers = [
            _Worker(f"w{i}", speed, hardware, dispatcher.index, lambda: self.now)
            for i, speed in enumerate(hardware.speeds)
        ]
        self.workers = {worker.view.id: worker for worker in workers}
        for worker in workers:
            dispatcher.join(worker.view)
        self._step_ends: list[tuple[float, int, _Worker]] = []
        self._order = itertools.count()
        self._woken: list[_Worker] = []
        self._open: dict[Sequence, tuple[Ticket, Outcome]] = {}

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
        self._open[sequence] = ticket, outcome
        self.dispatcher.submit(ticket)
        self._wake()
        return outcome

    def _deliver(self, sequence: Sequence) -> None:
        ticket, outcome = self._open[sequence]
        if ticket.refusal:
            del self._open[sequence]
            return
        outcome.worker = ticket.assignment.worker_id
        sequence.ordered, sequence.pinned_blocks = ticket.round.ordered, ticket.round.pinned_blocks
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
        self.now, _, worker = heapq.heappop(self._step_ends)
        assert worker.step
        scheduler, (work, seconds) = worker.scheduler, worker.step
        sampled = [chunk for chunk in work.chunks if chunk.samples]
        scheduler.update(work, {chunk.sequence: [_ANSWER] for chunk in sampled}, seconds)
        for chunk in sampled:
            if chunk.end == (sequence := chunk.sequence).num_prompt_tokens:
                self._first_token(sequence)
            if chunk.end + 1 == sequence.max_length:
                scheduler.remove(sequence)
                ticket, outcome = self._open.pop(sequence)
                outcome.ended = self.now
                self.dispatcher.end(ticket)
        if changes := scheduler.blocks.take_changes():
            worker.view.cache.apply(changes)
        load = scheduler.usage()
        self._begin_step(worker)
        self.dispatcher.report(worker.view, load)
        self._wake()

    def _first_token(self, sequence: Sequence) -> None:
        ticket, outcome = self._open[sequence]
        assert ticket.stage is Stage.SENT
        outcome.first_token, outcome.cached_tokens = self.now, sequence.num_cached_tokens or 0
        self.dispatcher.start(ticket)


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
