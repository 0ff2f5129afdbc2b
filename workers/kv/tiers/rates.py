"""How long loads take, as measured, and so whether one beats computing."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from volery.protos.wire.frames import SOURCES, Place

_KEPT = 0.9  # of the measurements, at each new one
REMEMBERED_S = 120  # so a source that was too slow is tried, and measured, again
_USUAL_COSTS = {Place.HOST: 0.1, Place.DISK: 0.2, Place.PEER: 0.3}


class _Measured(NamedTuple):
    seconds: float = 0
    size: float = 0
    until: float = -math.inf


class LoadRates:
    """Sizes are in pages. A source counts as instant while it is not measured."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._measured = dict.fromkeys(SOURCES, _Measured())
        self._backlog: Counter[Place] = Counter()

    def begin(self, source: Place, size: int) -> None:
        self._backlog[source] += size

    def end(self, source: Place, size: int, moved: int, seconds: float) -> None:
        self._backlog[source] -= size
        if moved:
            old, now = self._measured[source], self._clock()
            kept = _KEPT * (now < old.until)
            totals = kept * old.seconds + seconds, kept * old.size + moved
            self._measured[source] = _Measured(*totals, now + REMEMBERED_S)

    def seconds(self, sizes: Mapping[Place, int]) -> float:
        """Until these have all come. The sources work side by side."""
        each = ((size + self._backlog[x]) * self._page_s(x) for x, size in sizes.items() if size)
        return max(each, default=0)

    def costs(self, compute_s: float) -> tuple[float, ...]:
        """For Load.source_costs, given the time to compute a page."""
        return tuple(
            (compute_s and self._page_s(x) / compute_s) or _USUAL_COSTS[x] for x in SOURCES
        )

    def _page_s(self, source: Place) -> float:
        seconds, size, until = self._measured[source]
        return seconds / size if self._clock() < until else 0
