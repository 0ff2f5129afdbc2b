"""The waiting queue, which tells the scheduler who starts next."""

from abc import ABC, abstractmethod

from volery.workers.arrivals import Arrivals
from volery.workers.kv.sequence import Sequence


class Queue(ABC):
    @property
    def tip_tokens(self) -> int:
        """The length of the prefix that the whole batch shares, if the queue keeps track."""
        return 0

    @property
    def stop_share(self) -> float:
        """Of the decisions so far, those that left a sequence waiting on purpose."""
        return 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def put_back(self, sequence: Sequence) -> None:
        """It was preempted, and goes before all others."""

    @abstractmethod
    def remove(self, sequence: Sequence) -> None:
        """It has ended or been cancelled, whether it was waiting or running."""

    @abstractmethod
    def next(self) -> Sequence | None:
        """Who should start if there is room; None is a STOP. Some sequence must be waiting."""

    @abstractmethod
    def start(self, sequence: Sequence) -> None: ...

    def observe(self, seconds: float, decoding: bool) -> None:  # noqa: B027
        """A step has run, and its sequences have not yet been removed."""


class FcfsQueue(Queue):
    """First come, first served."""

    def __init__(self) -> None:
        self._waiting: Arrivals[Sequence] = Arrivals()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence, sequence.precedence)

    def put_back(self, sequence: Sequence) -> None:
        self._waiting.add_first(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)

    def next(self) -> Sequence | None:
        return next(iter(self._waiting))

    def start(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
