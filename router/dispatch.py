"""Places each request on a worker, and hands each worker its queue a round at a time.

It has no sockets and no clock, so the simulator drives this very class.
"""

from itertools import count, islice

from volery.protos.errors import Exhausted, Unavailable
from volery.protos.frames import Load
from volery.router.desk import Desk, Stage, Ticket
from volery.router.index import PrefixIndex
from volery.router.options import RouterOptions
from volery.router.ordering import order_round
from volery.router.placement import PLACEMENTS
from volery.router.rounds import Lane

_MOST_VICTIMS = 4  # of the workers with a backlog, how many an idle one looks at
_FULL = "the queue is full (max_queue, max_queue_tokens, tenant_share), and no bid in it is lower"


class NoWorker(Unavailable):
    """None of the workers that there are now can take the request."""


class Dispatcher:
    def __init__(self, options: RouterOptions) -> None:
        self.options = options
        self.desks: list[Desk] = []
        self.index = PrefixIndex()
        self._placement = PLACEMENTS[options.placement](self.index)
        self._arrivals, self._rounds = count(), count(1)
        self._freed: set[Desk] = set()  # those whose work has fallen since their last report

    def join(self, desk: Desk) -> None:
        """A new worker starts level with the least used one, so that it is not flooded."""
        desk.recent_tokens = min((other.recent_tokens for other in self.desks), default=0) / 2
        self.desks.append(desk)
        desk.open = True
        self.report(desk, desk.load)

    def leave(self, desk: Desk) -> None:
        """Its queue is placed anew. What it had been sent is lost. It need not have joined."""
        if desk.open:
            self.desks.remove(desk)
        desk.open = False
        self._freed.discard(desk)
        for lane in (desk.generation, desk.pipelines):
            for ticket in list(lane.sent):
                desk.drop(ticket)
            self._place_anew(desk, lane)
        desk.cache.close()

    def submit(self, ticket: Ticket) -> None:
        """The ticket is notified once, perhaps before this returns, unless it is ended first."""
        if not (fitting := ticket.fitting(self.desks)):
            self._refuse(ticket, NoWorker("no worker is ready"))
            return
        ticket.arrival = next(self._arrivals)
        if self.options.admission != "auction":
            ticket.bid = 0
        (desk := self._place(ticket, fitting)).take(ticket)
        if desk.recent_tokens > max(desk.about.limits.kv_tokens, 64 * desk.about.step_tokens):
            for other in self.desks:
                other.recent_tokens /= 2
        lane = desk.lane(ticket)
        if ticket.urgent:
            lane.hand_over(ticket)
            ticket.stage, ticket.ordered = Stage.SENT, True
            ticket.notify(ticket)
            return
        self._send(desk, lane)
        while shed := lane.excess(self.options, ticket.tenant):
            self._refuse(shed, Exhausted(_FULL))

    def check_room(self, tenant: str, bid: int, tokens: int) -> None:
        """Raises Exhausted if a generation of this size would be shed from every queue."""
        bid *= self.options.admission == "auction"
        lanes = [desk.generation for desk in self.desks if desk.max_length]
        rivals = (lane.excess(self.options, tenant, tokens) for lane in lanes)
        if lanes and all(rival and rival.bid >= bid for rival in rivals):
            raise Exhausted(_FULL)

    def drain(self, desk: Desk) -> None:
        """Its queue is placed anew. It keeps what it has been sent."""
        desk.draining = True
        for lane in (desk.generation, desk.pipelines):
            self._place_anew(desk, lane)

    def start(self, ticket: Ticket) -> None:
        """Its first token has come. A report must follow."""
        ticket.desk.start(ticket)
        ticket.on_start()
        self._freed.add(ticket.desk)

    def end(self, ticket: Ticket) -> None:
        """It has finished, failed or been cancelled, at any stage. A second call does nothing.

        If the worker had it, the next report fills the gap.
        """
        if ticket.stage is not Stage.ENDED:
            ticket.desk.drop(ticket)
            if ticket.desk.open:
                self._freed.add(ticket.desk)

    def report(self, desk: Desk, load: Load) -> None:
        desk.report(load)
        if not desk.open:
            return
        may_take_over = not desk.draining and (desk in self._freed or not desk.num_in_flight)
        self._freed.discard(desk)
        for lane in (desk.generation, desk.pipelines):
            if may_take_over and not lane and desk.wants_round(lane):
                self._take_over(desk, lane)
            self._send(desk, lane)
        lane = desk.generation
        if load.contested_share and (members := lane.close_extra_round(load.contested_share)):
            self._send_round(members, desk, lane)

    def order(self, members: list[Ticket], desk: Desk) -> list[Ticket]:
        """Benchmarks override it."""
        return order_round(members, desk, self.options)

    def _place(self, ticket: Ticket, fitting: list[Desk]) -> Desk:
        """A worker that drains, or whose queue is full, is the last resort."""

        def full(desk: Desk) -> bool:
            return bool(desk.lane(ticket).excess(self.options, ticket.tenant, ticket.prompt_tokens))

        if (desk := self._placement.place(ticket, fitting)).draining or full(desk):
            staying = [other for other in fitting if not other.draining] or fitting
            roomy = [other for other in staying if not full(other)]
            return self._placement.place(ticket, roomy or staying)
        return desk

    def _place_anew(self, desk: Desk, lane: Lane) -> None:
        queued = list(lane.newest_first())
        for ticket in queued:
            desk.drop(ticket)
        for ticket in reversed(queued):
            self.submit(ticket)

    def _refuse(self, ticket: Ticket, refusal: Exception) -> None:
        self.end(ticket)
        ticket.refusal = refusal
        ticket.notify(ticket)

    def _send(self, desk: Desk, lane: Lane) -> None:
        while lane and desk.wants_round(lane):
            members = lane.close_round(self.options.round_size, self.options.admission != "fcfs")
            self._send_round(members, desk, lane)

    def _send_round(self, members: list[Ticket], desk: Desk, lane: Lane) -> None:
        number, ordered = next(self._rounds), any(ticket.bid for ticket in members)
        members = self.order(members, desk)
        lane.latest += members
        for place, ticket in enumerate(members, 1):
            ticket.round, ticket.round_size, ticket.place = number, len(members), place
            ticket.stage, ticket.ordered = Stage.SENT, ordered
            ticket.notify(ticket)

    def _take_over(self, idle: Desk, lane: Lane) -> None:
        """Look at the ends of the longest queues, a round's worth of each."""
        size, generates = self.options.round_size, lane is idle.generation
        queues = {x: x.generation if generates else x.pipelines for x in self.desks}
        backlogged = sorted(filter(queues.get, queues), key=lambda desk: -desk.open_tokens)
        moved: list[Ticket] = []
        for victim in backlogged[:_MOST_VICTIMS]:
            behind_tokens = 0
            for ticket in list(islice(queues[victim].newest_first(), size - len(moved))):
                if ticket.fitting([idle]) and self._placement.should_move(
                    ticket, behind_tokens, idle
                ):
                    victim.drop(ticket)
                    idle.take(ticket)
                    moved.append(ticket)
                else:
                    behind_tokens += ticket.work_tokens
        for ticket in sorted(moved, key=lambda x: x.arrival):  # oldest first again
            lane.remove(ticket)
            lane.add(ticket)
