"""Chooses the worker for a request."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Candidate(Protocol):
    @property
    def num_in_flight(self) -> int:
        """Choices sent to the worker that have not yet ended, been cancelled or failed."""


C = TypeVar("C", bound=Candidate)


class LeastLoaded:
    """The worker with the fewest choices in flight. Equals take turns."""

    def __init__(self) -> None:
        self._turn = 0

    def place(self, workers: Sequence[C]) -> C:
        least = min(worker.num_in_flight for worker in workers)
        equals = [worker for worker in workers if worker.num_in_flight == least]
        self._turn += 1
        return equals[self._turn % len(equals)]
