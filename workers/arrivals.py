"""A worker's waiting requests in their order of arrival, which a bid may pass between routers."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, TypeVar

from volery.protos.api.request import Precedence

MOST_PASSES = 256  # after so many have gone ahead of a request, no more do

T = TypeVar("T")


@dataclass(slots=True)
class _Place:
    precedence: Precedence
    passes: int = 0


class Arrivals(Generic[T]):
    """One router's requests keep the order that its auction gave them."""

    def __init__(self) -> None:
        self._line: OrderedDict[T, _Place] = OrderedDict()

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[T]:
        return iter(self._line)

    def add(self, item: T, precedence: Precedence) -> None:
        """It passes the other routers' lower bids. Its own router's go with it, at its bid,
        unless they are background requests."""
        line = self._line

        def is_lower(other: T) -> bool:
            return line[other].precedence.bid < precedence.bid and line[other].passes < MOST_PASSES

        lower = list(takewhile(is_lower, reversed(line)))
        line[item] = _Place(precedence)
        for other in reversed(lower):
            theirs = line[other].precedence
            if theirs.router == precedence.router and not theirs.background:
                line[other].precedence = precedence
            else:
                line[other].passes += 1
                line.move_to_end(other)

    def add_first(self, item: T) -> None:
        self._line[item] = _Place(Precedence(), MOST_PASSES)
        self._line.move_to_end(item, last=False)

    def remove(self, item: T) -> bool:
        """Returns whether it was there."""
        return self._line.pop(item, None) is not None
