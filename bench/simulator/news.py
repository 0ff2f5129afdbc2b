"""What each simulated router knows of the workers, and when.

As in a real cluster, a router hears of a step at once if it is alone, or if one of its own requests
has started or ended in it. All else is `stale_s` late: other steps, and the other routers' load.
"""

import math
import operator
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from volery.protos.wire.frames import Booked, CacheChanges, Load, Welcome
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.worker_view import WorkerView


@dataclass(slots=True)
class _Link:
    dispatcher: Dispatcher
    view: WorkerView
    told: Booked = field(default_factory=Booked)
    unheard: deque[tuple[float, list[CacheChanges]]] = field(default_factory=deque)
    heard_at: float = -1.0  # the time of the last step that it has heard of


class News:
    def __init__(
        self, dispatchers: Sequence[Dispatcher], workers: Mapping[str, Welcome], stale_s: float
    ) -> None:
        self._stale_s = stale_s
        self._links = {
            name: [_Link(x, WorkerView(name, about, x.index)) for x in dispatchers]
            for name, about in workers.items()
        }
        for link in (link for links in self._links.values() for link in links):
            for cache in link.view.caches:
                cache.apply(CacheChanges(0, b"", whole=True))
            link.dispatcher.join(link.view)
        self._late: deque[tuple[float, Callable[[], None]]] = deque()
        self._spread_at = dict.fromkeys(workers, -stale_s)

    @property
    def next_due(self) -> float:
        return self._late[0][0] if self._late else math.inf

    def deliver(self, now: float) -> None:
        while self._late and self._late[0][0] <= now:
            self._late.popleft()[1]()

    def note_step(
        self,
        worker: str,
        changes: list[CacheChanges],
        load: Load,
        concerned: Collection[int],
        now: float,
    ) -> None:
        self.deliver(now)
        links = self._links[worker]
        for router, link in enumerate(links):
            if changes:
                link.unheard.append((now, changes))
            if len(links) == 1 or router in concerned:
                self._hear(link, now, load)
                self.note_booking(router, worker, now)
        if len(links) > 1 and (
            changes or concerned or now > self._spread_at[worker] + self._stale_s
        ):
            self._spread_at[worker] = now
            self._late.append((now + self._stale_s, partial(self._spread, worker, now, load)))

    def note_booking(self, router: int, worker: str, now: float) -> None:
        if len(links := self._links[worker]) == 1:
            return
        if (booked := (link := links[router]).view.booked) != link.told:
            change, link.told = Booked(*map(operator.sub, booked, link.told)), booked
            self._late.append((now + self._stale_s, partial(self._book, links, link, change)))

    def _spread(self, worker: str, at: float, load: Load) -> None:
        for router, link in enumerate(self._links[worker]):
            if link.heard_at < at:
                self._hear(link, at, load)
            self.note_booking(router, worker, at + self._stale_s)

    def _hear(self, link: _Link, at: float, load: Load) -> None:
        """Of the steps up to that time."""
        while link.unheard and link.unheard[0][0] <= at:
            for changes in link.unheard.popleft()[1]:
                link.view.caches[changes.place].apply(changes)
        link.heard_at = at
        link.dispatcher.report(link.view, load)

    def _book(self, links: list[_Link], booker: _Link, change: Booked) -> None:
        for view in (link.view for link in links if link is not booker):
            view.note_others(Booked(*map(operator.add, view.others, change)))
