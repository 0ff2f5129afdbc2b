"""Places each request on a worker, and hands each worker its queue a round at a time.

Background requests have queues of their own, with bounds of their own, and no auction. They get a
round only while the worker would take one of the others and there are none. They are sent with
BACKGROUND_BID, so that the worker too puts them last.
"""

from itertools import accumulate, count, islice

from volery.protos.api.errors import Exhausted, Unavailable
from volery.protos.api.request import BACKGROUND_BID
from volery.protos.wire.frames import Bequest, Load
from volery.router.options import RouterOptions
from volery.router.scheduling.index import PrefixIndex
from volery.router.scheduling.ordering import OrderedTicket, order_round
from volery.router.scheduling.placement import PLACEMENTS
from volery.router.scheduling.supply import Holdings
from volery.router.scheduling.ticket import Assignment, RoundResult, Stage, Ticket
from volery.router.scheduling.worker_queue import WorkerQueue
from volery.router.scheduling.worker_view import WorkerView

_MOST_VICTIMS = 4  # of the workers with a backlog, how many an idle one looks at
_FULL = "the queue is full (max_queue, max_queue_tokens, tenant_share), and no bid in it is lower"


class NoWorker(Unavailable):
    """None of the workers that there are now can take the request."""


class Dispatcher:
    def __init__(self, options: RouterOptions) -> None:
        self.options = options
        self.workers: list[WorkerView] = []
        self.index = PrefixIndex()
        self._placement = PLACEMENTS[options.placement](self.index)
        self._arrivals, self._rounds = count(), count(1)
        self._placed: dict[Ticket, WorkerView] = {}  # until they end
        self._background: set[Ticket] = set()  # of those
        self._freed: set[WorkerView] = set()  # those whose work has fallen since their last report
        self._backlogged: dict[WorkerView, None] = {}  # those with a queue, and some that had one

    def join(self, worker: WorkerView) -> None:
        """A new worker starts level with the least used one, so that it is not flooded."""
        worker.recent_tokens = min((other.recent_tokens for other in self.workers), default=0) / 2
        self.workers.append(worker)
        worker.open = True
        self.report(worker, worker.load)

    def leave(self, worker: WorkerView) -> None:
        """Its queue is placed anew. What it had been sent is lost. It need not have joined."""
        if worker.open:
            self.workers.remove(worker)
        worker.open = False
        self._freed.discard(worker)
        self._backlogged.pop(worker, None)
        for queue in worker.queues:
            for ticket in list(queue.sent):
                self._drop(ticket)
            self._place_anew(worker, queue)
        for cache in worker.caches:
            cache.close()

    def submit(self, ticket: Ticket) -> None:
        """The ticket is notified once, perhaps before this returns, unless it is ended first."""
        if not (fitting := [x for x in self.workers if x.fits(ticket.demand)]):
            self._refuse(ticket, NoWorker("no worker is ready"))
            return
        if self.options.admission != "auction" or ticket.demand.background:
            ticket.bid = 0
        holdings = self._holdings(ticket)
        worker = self._place(ticket, fitting, holdings)
        self._assign(ticket, worker, holdings, next(self._arrivals))
        if worker.recent_tokens > max(worker.about.limits.kv_tokens, 64 * worker.about.step_tokens):
            for other in self.workers:
                other.recent_tokens /= 2
        queue = worker.queue_for(ticket)
        if ticket.urgent:
            queue.hand_over(ticket)
            ticket.stage, ticket.round = Stage.SENT, RoundResult(ordered=True)
            if ticket.demand.background:
                ticket.round = RoundResult(precedence=BACKGROUND_BID)
            ticket.notify(ticket)
            return
        self._send(worker, queue)
        while shed := queue.excess(self.options, ticket.demand.tenant):
            self._refuse(shed, Exhausted(_FULL))

    def check_room(self, tenant: str, bid: int, tokens: int, background: bool = False) -> None:
        """Raises Exhausted if a generation of this size would be shed from every queue."""
        bid *= self.options.admission == "auction" and not background
        workers = (x for x in self.workers if x.max_length)
        queues = [x.background[x.generation] if background else x.generation for x in workers]
        rivals = (queue.excess(self.options, tenant, tokens) for queue in queues)
        if queues and all(rival and rival.bid >= bid for rival in rivals):
            raise Exhausted(_FULL)

    def drain(self, worker: WorkerView) -> None:
        """Its queue is placed anew. It keeps what it has been sent, and others get its tiers."""
        worker.draining = True
        if peer := worker.about.peer:
            heirs = [x for x in self.workers if x.about.peer and not x.draining]
            for number, heir in enumerate(sorted(heirs, key=lambda x: x.id)):
                heir.bequests.append(Bequest(peer, number, len(heirs)))
        for queue in worker.queues:
            self._place_anew(worker, queue)

    def start(self, ticket: Ticket) -> None:
        """Its first token has come. A report must follow."""
        (worker := self._placed[ticket]).start(ticket)
        ticket.stage = Stage.RUNNING
        ticket.on_start()
        self._freed.add(worker)

    def end(self, ticket: Ticket) -> None:
        """It has finished, failed or been cancelled, at any stage. A second call does nothing.

        If the worker had it, the next report fills the gap.
        """
        if worker := self._placed.get(ticket):
            self._drop(ticket)
            if worker.open:
                self._freed.add(worker)

    def report(self, worker: WorkerView, load: Load) -> None:
        worker.report(load)
        if not (worker.open and self._backlogged):  # as with most reports
            self._freed.discard(worker)
            return
        has_room = worker in self._freed or not worker.all_in_flight
        may_take_over = has_room and not worker.draining
        self._freed.discard(worker)
        for queue in worker.queues if self._background else (worker.generation, worker.pipelines):
            if may_take_over and not queue and worker.wants_round(queue):
                self._take_over(worker, queue)
            self._send(worker, queue)
        queue = worker.generation
        if load.contested_share and (members := queue.close_extra_round(load.contested_share)):
            self._send_round(members, worker, queue)

    def order(self, members: list[Ticket], worker: WorkerView) -> list[OrderedTicket]:
        """Benchmarks override it."""
        return order_round(members, worker, self.options)

    def _holdings(self, ticket: Ticket) -> Holdings:
        return Holdings(self.index, self.workers, ticket.demand)

    def _place(self, ticket: Ticket, fitting: list[WorkerView], holdings: Holdings) -> WorkerView:
        """A worker that drains, or whose queue is full, is the last resort."""

        def full(worker: WorkerView) -> bool:
            queue, demand = worker.queue_for(ticket), ticket.demand
            return bool(queue.excess(self.options, demand.tenant, demand.prompt_tokens))

        if (worker := self._placement.place(ticket, fitting, holdings)).draining or full(worker):
            staying = [other for other in fitting if not other.draining] or fitting
            roomy = [other for other in staying if not full(other)]
            return self._placement.place(ticket, roomy or staying, holdings)
        return worker

    def _assign(self, ticket: Ticket, worker: WorkerView, holdings: Holdings, arrival: int) -> None:
        supply = holdings.supply(worker)
        ticket.assignment = Assignment(
            worker.id, worker.slot, supply.uncached_tokens, arrival, supply.peer
        )
        ticket.stage, ticket.refusal, self._placed[ticket] = Stage.QUEUED, None, worker
        if ticket.demand.background:
            self._background.add(ticket)
        worker.take(ticket)

    def _drop(self, ticket: Ticket) -> None:
        self._placed.pop(ticket).drop(ticket)
        self._background.discard(ticket)
        ticket.stage = Stage.ENDED

    def _place_anew(self, worker: WorkerView, queue: WorkerQueue) -> None:
        queued = list(queue.newest_first())
        for ticket in queued:
            self._drop(ticket)
        for ticket in reversed(queued):
            self.submit(ticket)

    def _refuse(self, ticket: Ticket, refusal: Exception) -> None:
        self.end(ticket)
        ticket.refusal = refusal
        ticket.notify(ticket)

    def _send(self, worker: WorkerView, queue: WorkerQueue) -> None:
        while queue and worker.wants_round(queue):
            members = queue.close_round(self.options.round_size, self.options.admission != "fcfs")
            self._send_round(members, worker, queue)
        overtakes = queue is worker.generation and self.options.admission != "fcfs"
        if queue and overtakes and worker.about.batching != "fcfs":
            size, step_tokens = self.options.round_size, worker.about.step_tokens
            if members := queue.close_express_round(size, step_tokens):
                self._send_round(members, worker, queue)
        if queue:
            self._backlogged[worker] = None
        elif not worker.num_queued:
            self._backlogged.pop(worker, None)

    def _send_round(self, members: list[Ticket], worker: WorkerView, queue: WorkerQueue) -> None:
        number, ordered = next(self._rounds), any(ticket.bid for ticket in members)
        places = self.order(members, worker)
        queue.latest.extend(place.ticket for place in places)
        highest = list(accumulate((place.ticket.bid for place in reversed(places)), max))
        if members[0].demand.background:
            highest = [BACKGROUND_BID] * len(places)
        for place, (ticket, payment, pinned_blocks) in enumerate(places, 1):
            ticket.round = RoundResult(
                number, len(places), place, payment, ordered, pinned_blocks, highest[-place]
            )
            ticket.stage = Stage.SENT
            ticket.notify(ticket)

    def _take_over(self, idle: WorkerView, queue: WorkerQueue) -> None:
        """Look at the ends of the longest queues, a round's worth of each."""
        size, kind = self.options.round_size, idle.queues.index(queue)
        queues = {x: x.queues[kind] for x in self._backlogged}
        backlogged = sorted(
            filter(queues.get, queues), key=lambda x: (-x.open_tokens, -x.background_tokens)
        )
        moved: list[Ticket] = []
        for victim in backlogged[:_MOST_VICTIMS]:
            behind_tokens = 0
            for ticket in list(islice(queues[victim].newest_first(), size - len(moved))):
                holdings = self._holdings(ticket)
                if idle.fits(ticket.demand) and self._placement.should_move(
                    ticket, behind_tokens, victim, idle, holdings.supply(idle)
                ):
                    self._drop(ticket)
                    self._assign(ticket, idle, holdings, ticket.assignment.arrival)
                    moved.append(ticket)
                else:
                    behind_tokens += ticket.work_tokens
        for ticket in sorted(moved, key=lambda x: x.assignment.arrival):  # oldest first again
            queue.remove(ticket)
            queue.add(ticket)
