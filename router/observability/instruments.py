"""A counter, a gauge and a histogram of one model.

Each passes its events on to Ray's metric, if it has one. It also keeps what /metrics shows: the
sum over the workers, as plain data that one router can send to another.
"""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

Tags = dict[str, str]


class Instrument:
    def __init__(self, name: str, text: str, in_ray: Any) -> None:
        self.name, self.text, self._in_ray = name, text, in_ray


class Counter(Instrument):
    def __init__(self, name: str, text: str, in_ray: Any, label: str = "") -> None:
        """`label` is the only one that `value` keeps apart."""
        super().__init__(name, text, in_ray)
        self.label = label
        self.value: dict[str, float] = {} if label else {"": 0}
        self._unsent: dict[tuple[tuple[str, str], ...], float] = {}  # to Ray, by tags

    def inc(self, amount: float, tags: Tags | None = None, *, in_ray: bool = True) -> None:
        """A series should exist before its first event, or `rate` misses that one. So 0 counts."""
        key = tags.get(self.label, "") if tags else ""
        self.value[key] = self.value.get(key, 0) + amount
        if in_ray and self._in_ray:
            series = tuple(tags.items()) if tags else ()
            self._unsent[series] = self._unsent.get(series, 0) + amount

    def flush(self) -> None:
        """A call of Ray's is dear, so it gets the sum of many events."""
        unsent, self._unsent = self._unsent, {}
        for series, amount in unsent.items():
            self._in_ray.inc(max(amount, sys.float_info.min), dict(series))  # Ray refuses 0


class Gauge(Instrument):
    """/metrics reads the workers' state afresh, so nothing is kept."""

    def set(self, value: float, tags: Tags | None = None) -> None:
        if self._in_ray:
            self._in_ray.set(value, tags)


class Histogram(Instrument):
    def __init__(self, name: str, text: str, in_ray: Any, bounds: Sequence[float]) -> None:
        super().__init__(name, text, in_ray)
        self.bounds = bounds
        self.value = [0.0] * (len(bounds) + 2)  # each bucket's own count, and last the sum

    def observe(self, amount: float, tags: Tags | None = None, *, in_ray: bool = True) -> None:
        self.value[bisect_left(self.bounds, amount)] += 1
        self.value[-1] += amount
        if in_ray and self._in_ray:
            self._in_ray.observe(amount, tags)

    def observe_many(self, count: int, total: float) -> None:
        """Where only their sum is known. They go into the last bucket, which has no bound."""
        self.value[-2] += count
        self.value[-1] += total
