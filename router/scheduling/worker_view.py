"""What the router knows of one worker: its cache, its speed, and the requests placed on it."""

from volery.protos.wire.frames import Bequest, Booked, Load, Place, Welcome
from volery.router.scheduling.index import PrefixIndex, WorkerIndex
from volery.router.scheduling.ticket import Demand, Stage, Ticket
from volery.router.scheduling.worker_queue import WorkerQueue


class WorkerView:
    """Generation and pipelines have a queue each, as the worker runs them side by side.

    Behind each is another for background requests. Their work is counted apart, since it delays
    only other background requests.
    """

    def __init__(self, worker_id: str, about: Welcome, index: PrefixIndex) -> None:
        self.id, self.about = worker_id, about
        self.max_length = about.limits.max_length
        self.open = False  # to new requests
        self.draining = False  # it gets work only if no other worker can take it
        self.load = Load()  # as the worker last reported it
        self.speed = 0.0
        self.caches = [WorkerIndex(x, about.resume_blocks) for x in (index, *index.tiers)]
        self.cache = self.caches[Place.DEVICE]
        self.slot = self.cache.slot  # in each of them
        self.generation, self.pipelines = WorkerQueue(), WorkerQueue()
        self.background = {self.generation: WorkerQueue(), self.pipelines: WorkerQueue()}
        self._ahead_of = {behind: ahead for ahead, behind in self.background.items()}
        self.queues = (*self.background, *self._ahead_of)  # in the same order at every worker
        self.unfit: dict[str, str] = {}  # pipelines that it has not as they are stored, and why
        self.num_in_flight = 0  # choices and pipeline requests, from placement to their end
        self.open_tokens = 0  # the work that they still need, and that other routers' requests do
        self.background_tokens = 0  # the work that this router's background requests still need
        self.others = Booked()  # by the other routers
        self.adapters: set[str] = set()  # that it has, or has been sent a request for
        self._begun_tokens = 0  # of a prompt that is part done, and already taken off
        self.recent_tokens = 0.0  # all the work placed here, fading
        self._awaited: dict[Ticket, int] = {}  # those not started, each with the room that it adds
        self._awaited_tokens = 0
        self.free_tokens = about.limits.kv_tokens  # in its pool once those have started; may be < 0
        self.bequests: list[Bequest] = []  # that it has yet to be told of

    @property
    def num_queued(self) -> int:
        return sum(map(len, self.queues))

    @property
    def booked(self) -> Booked:
        """By this router."""
        return Booked(self.open_tokens - self.others.tokens, self.num_in_flight, self.num_queued)

    @property
    def all_in_flight(self) -> int:
        return self.num_in_flight + self.others.in_flight

    def note_others(self, others: Booked) -> None:
        self.open_tokens += others.tokens - self.others.tokens
        self.others = others

    def report(self, load: Load) -> None:
        if load.adapters != self.load.adapters:
            self.adapters = set(load.adapters)
        self.load, self.speed = load, load.tokens_per_s
        self._count_begun(load.prefilled_tokens)
        self._count_room(0)

    def queue_for(self, ticket: Ticket) -> WorkerQueue:
        queue = self.pipelines if ticket.demand.pipeline else self.generation
        return self.background[queue] if ticket.demand.background else queue

    def num_queued_for(self, queue: WorkerQueue) -> int:
        """For generation or for pipelines, in the background or not."""
        return len(queue) + len(self.background[queue])

    def fits(self, demand: Demand) -> bool:
        if demand.pipeline:
            return demand.pipeline in self.about.pipelines and demand.pipeline not in self.unfit
        return demand.prompt_tokens + (demand.max_tokens or 1) <= self.max_length

    def uncached_tokens(self, demand: Demand) -> int:
        return max(demand.prompt_tokens - self.cache.match(demand.hashes) * demand.block_size, 1)

    def wants_round(self, queue: WorkerQueue) -> bool:
        step_tokens, load = self.about.step_tokens, self.load
        if queue is self.generation:
            tokens = self._begun_tokens + load.stalled_tokens
            return queue.runs_low(step_tokens, tokens, load.stalled_sequences)
        if (ahead := self._ahead_of.get(queue)) is not None:
            if ahead or not self.wants_round(ahead):
                return False
            if ahead is self.generation:
                tokens = load.prefilled_tokens + load.stalled_tokens
                return queue.runs_low(step_tokens, tokens, load.stalled_sequences)
        running = next(iter(queue.sent), None)  # a pipeline does not say when it starts
        return queue.runs_low(step_tokens, running.assignment.uncached_tokens if running else 0)

    def take(self, ticket: Ticket) -> None:
        demand = ticket.demand
        shared = self.cache.expected.add(self.slot, demand.hashes)
        if shared and not any(demand.hashes[shared - 1] in cache.held for cache in self.caches):
            ticket.assignment = ticket.assignment._replace(follows=True)
        own_tokens = demand.prompt_tokens - shared * demand.block_size
        self._awaited[ticket] = 0 if demand.pipeline or demand.background else own_tokens
        self._count_room(self._awaited[ticket])
        self.queue_for(ticket).add(ticket)
        if ticket.demand.adapter:
            self.adapters.add(ticket.demand.adapter)
        self.num_in_flight += ticket.demand.choices
        self._count_work(ticket, ticket.work_tokens)
        if not demand.background:
            self.recent_tokens += ticket.work_tokens

    def start(self, ticket: Ticket) -> None:
        """Its prompt is computed, and the worker has reported the blocks."""
        self.cache.expected.remove(self.slot, ticket.demand.hashes)
        self._count_room(-self._awaited.pop(ticket))
        self.queue_for(ticket).remove(ticket)
        self._count_work(ticket, -ticket.assignment.uncached_tokens)
        self._count_begun(self._begun_tokens)

    def drop(self, ticket: Ticket) -> None:
        if ticket.stage is not Stage.QUEUED:
            self.queue_for(ticket).count_at_worker(ticket, -1)
        elif not ticket.demand.background:
            self.recent_tokens = max(self.recent_tokens - ticket.work_tokens, 0)
        if ticket.stage is not Stage.RUNNING:
            self.start(ticket)
        self.num_in_flight -= ticket.demand.choices
        self._count_work(ticket, -ticket.demand.output_tokens)

    def _count_work(self, ticket: Ticket, tokens: int) -> None:
        if ticket.demand.background:
            self.background_tokens += tokens
        else:
            self.open_tokens += tokens

    def _count_room(self, more_awaited: int) -> None:
        self._awaited_tokens += more_awaited
        in_use = self.load.kv_blocks_in_use * self.about.block_size
        self.free_tokens = self.about.limits.kv_tokens - in_use - self._awaited_tokens

    def _count_begun(self, tokens: int) -> None:
        tokens = min(tokens, self.generation.sent_tokens)  # the prompt may be another router's
        self.open_tokens -= tokens - self._begun_tokens
        self._begun_tokens = tokens
