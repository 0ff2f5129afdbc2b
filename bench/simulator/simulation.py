"""A cluster as discrete events: the real dispatcher, schedulers and block managers; no model."""

import heapq
import itertools
import math
import random
from array import array
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from volery.bench.simulator.news import News
from volery.bench.simulator.outcomes import Outcome
from volery.bench.simulator.worker import Hardware, Worker
from volery.bench.workloads.pacing import Due, Pacing
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.request import Precedence
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import Place
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Demand, Stage, Ticket
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence
from volery.workers.kv.tiers.copies import Copy

JITTER = 0.05  # a step's time varies by up to this share
_ANSWER = -(2**31)  # every generated token; no prompt has it


class _Open(NamedTuple):
    ticket: Ticket
    outcome: Outcome
    router: int
    on_close: Callable[[], None]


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
            Worker(f"w{i}", speed, hardware, lambda: self.now)
            for i, speed in enumerate(hardware.speeds)
        ]
        self.workers = {worker.name: worker for worker in workers}
        self._dispatchers = dispatchers
        self._news = News(dispatchers, {x.name: x.about for x in workers}, stale_s)
        self._events: list[tuple[float, int, Callable[[], None]]] = []  # a heap
        self._order = itertools.count()
        self._woken: list[Worker] = []
        self._open: dict[Sequence, _Open] = {}
        for worker in (x for x in workers if x.tiers):  # so that routers know what loads cost it
            self._go_on(worker, range(len(dispatchers)))

    def run(
        self,
        trace: Trace,
        concurrency: int | None = None,
        progress: Callable[[int], object] = lambda count: None,
    ) -> list[Outcome]:
        """The outcomes are in order of arrival. `Pacing` says what `concurrency` means."""
        pacing = Pacing(trace, concurrency)
        outcomes: list[Outcome] = []

        def send(requests: list[Due]) -> None:
            for seconds, index in requests:
                self._call_in(seconds, partial(arrive, index))

        def arrive(index: int) -> None:
            outcomes.append(outcome := Outcome(trace.rows[index], self.now))
            self._arrive(outcome, trace.block_size, lambda: send(pacing.end(index)))
            progress(len(outcomes))

        send(pacing.begin())
        while self._open or len(outcomes) < len(trace.rows):
            self._next_event()
        return outcomes

    def _call_in(self, seconds: float, callback: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), callback))

    def _next_event(self) -> None:
        """Steps and arrivals bring the news that is due. With no step under way, what is open may
        be waiting in a router for nothing else."""
        due = self._news.next_due
        news_is_next = not self._events or due < self._events[0][0]
        if news_is_next and self._open and not any(x.step for x in self.workers.values()):
            assert due < math.inf, "requests are open, and nothing is going to happen"
            self.now = max(self.now, due)
            self._news.deliver(self.now)
        else:
            self.now, _, callback = heapq.heappop(self._events)
            callback()
        self._wake()

    def _arrive(
        self, outcome: Outcome, trace_block_size: int, on_close: Callable[[], None]
    ) -> None:
        """`on_close` is called when the request has ended, or has been refused."""
        if not self._hardware.fits(row := outcome.row):
            on_close()
            return
        sequence = Sequence(prompt_of(row, trace_block_size), row.output_length)
        hashes = reusable_hashes(b"", sequence.token_ids, self._hardware.block_size)
        ticket = ticket_of(row, hashes, self._hardware.block_size)
        ticket.notify = lambda _: self._deliver(sequence)
        router = self._entries.randrange(len(self._dispatchers))
        self._open[sequence] = _Open(ticket, outcome, router, on_close)
        self._news.deliver(self.now)
        self._dispatchers[router].submit(ticket)
        if not ticket.refusal:
            self._news.note_booking(router, ticket.assignment.worker_id, self.now)

    def _deliver(self, sequence: Sequence) -> None:
        ticket, outcome, router, _ = self._open[sequence]
        if ticket.refusal:
            self._open.pop(sequence).on_close()
            return
        outcome.worker = ticket.assignment.worker_id
        sequence.ordered, sequence.pinned_blocks = ticket.round.ordered, ticket.round.pinned_blocks
        sequence.precedence = Precedence(str(router), ticket.round.precedence, ticket.round.number)
        sequence.peer = ticket.assignment.peer
        sequence.owner, sequence.has_tenant = ticket.demand.tenant, bool(ticket.demand.tenant)
        self._woken.append(worker := self.workers[ticket.assignment.worker_id])
        worker.inbox.append(sequence)

    def _wake(self) -> None:
        while self._woken:
            if not (worker := self._woken.pop()).step:
                self._begin_step(worker)

    def _begin_step(self, worker: Worker) -> None:
        for sequence in worker.inbox:
            worker.scheduler.add(sequence)
        worker.inbox.clear()
        worker.step = None
        if tiers := worker.tiers:
            self._start_copies(worker, tiers.saves.take())
        work = worker.scheduler.schedule()
        if tiers:
            self._start_copies(worker, tiers.take_loads())
        if work.chunks:
            seconds = self._hardware.costs.step(work)
            seconds *= (1 + JITTER * (2 * self._draws.random() - 1)) / worker.speed
            worker.step = work, seconds
            self._call_in(seconds, partial(self._end_step, worker))

    def _start_copies(self, worker: Worker, copies: list[Copy]) -> None:
        def end(copy: Copy, peer: Worker | None) -> None:
            worker.end_copy(copy, peer)
            if not worker.step:
                self._go_on(worker, ())

        for copy in copies:
            peer = self.workers[copy.peer.host] if copy.peer and copy.source is Place.PEER else None
            self._call_in(worker.time_copy(copy, peer), partial(end, copy, peer))

    def _end_step(self, worker: Worker) -> None:
        assert worker.step
        scheduler, (work, seconds) = worker.scheduler, worker.step
        sampled = [chunk for chunk in work.chunks if chunk.samples]
        scheduler.update(work, {chunk.sequence: [_ANSWER] for chunk in sampled}, seconds)
        concerned = set()
        for chunk in sampled:
            ticket, outcome, router, _ = self._open[sequence := chunk.sequence]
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
                self._open.pop(sequence).on_close()
                outcome.ended = self.now
                self._dispatchers[router].end(ticket)
                concerned.add(router)
        self._go_on(worker, concerned)

    def _go_on(self, worker: Worker, concerned: Collection[int]) -> None:
        """As on a real worker, the next step has begun before the router hears of this one."""
        scheduler = worker.scheduler
        while worker.tiers and worker.ended_copies:
            worker.tiers.end(worker.ended_copies.pop(0))
        changes, load = scheduler.take_changes(), scheduler.usage()
        self._begin_step(worker)
        self._news.note_step(worker.name, changes, load, concerned, self.now)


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
    """That of one cache as large as all the pools and tiers, which takes requests one at a time."""
    each = hardware.num_blocks + sum(hardware.tier_blocks.values())
    blocks = BlockManager(each * len(hardware.speeds), hardware.block_size)
    rows, cached = [row for row in trace.rows if hardware.fits(row)], 0
    for row in rows:
        sequence = Sequence(prompt_of(row, trace.block_size), 0)
        blocks.admit(sequence)
        cached += sequence.num_computed
        sequence.num_computed = row.input_length
        blocks.release(sequence)
    return cached / sum(row.input_length for row in rows)
