"""How long loads take, as measured, and so whether one beats computing."""

from collections import Counter
from collections.abc import Mapping

from volery.protos.wire.frames import SOURCES, Place

_KEPT = 0.9  # of the measurements, at each new one
_USUAL_COSTS = {Place.HOST: 0.1, Place.DISK: 0.2, Place.PEER: 0.3}


class LoadRates:
    """Sizes are in pages. A source counts as instant until it has been measured."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys(SOURCES, (0.0, 0.0))  # of seconds and of sizes
        self._backlog: Counter[Place] = Counter()

    def begin(self, source: Place, size: int) -> None:
        self._backlog[source] += size

    def end(self, source: Place, size: int, moved: int, seconds: float) -> None:
        self._backlog[source] -= size
        if moved:
            total_s, total = self._totals[source]
            self._totals[source] = _KEPT * total_s + seconds, _KEPT * total + moved

    def doubt(self, source: Place) -> None:
        """It was passed over as too slow. In time it is tried again, and so measured again."""
        total_s, total = self._totals[source]
        self._totals[source] = _KEPT * total_s, total

    def seconds(self, sizes: Mapping[Place, int]) -> float:
        """Until these have all come. The sources work side by side."""
        each = ((size + self._backlog[x]) * self._page_s(x) for x, size in sizes.items() if size)
        return max(each, default=0)

    def costs(self, compute_s: float) -> tuple[float, ...]:
        """For Load.source_costs, given the time to compute a page."""
        measured = (compute_s and self._page_s(x) / compute_s for x in SOURCES)
        return tuple(
            round(x, 3) or _USUAL_COSTS[at] for x, at in zip(measured, SOURCES, strict=True)
        )

    def _page_s(self, source: Place) -> float:
        total_s, total = self._totals[source]
        return total and total_s / total
