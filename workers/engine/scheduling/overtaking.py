"""Who may start ahead of a long, cold prompt.

An agent's next turn is mostly cached, and behind a cold prompt of 100,000 tokens it would wait
until its own prefix had been evicted too. So one with at most a quarter of the work may go ahead:

- of a prompt that is being computed, in half of each step. That at most doubles the prompt's time.
- of one that waits for room in the pool, for `max_wait_s`. Then the room is kept for it.

Nobody passes a sequence of its own auctioned round.
"""

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator

from volery.protos.api.request import OVERTAKING_RATIO
from volery.workers.kv.sequence import Sequence

_MOST_TRIED = 16  # in a step

_Key = tuple[int, int]  # its tokens to compute, and its arrival


class Overtaking:
    def __init__(self, clock: Callable[[], float], max_wait_s: float) -> None:
        self._clock, self._max_wait_s = clock, max_wait_s
        self._line: list[tuple[_Key, Sequence]] = []  # the least work first
        self._keys: dict[Sequence, _Key] = {}
        self._rounds: dict[tuple[str, int], dict[Sequence, None]] = {}  # of those that are ordered
        self._blocked_since: dict[Sequence, float] = {}
        self._no_room_at: dict[Sequence, int] = {}  # with so many blocks in use
        self._arrivals = itertools.count()

    def wait(self, sequence: Sequence, tokens: int) -> None:
        """It has arrived, with so many tokens to compute."""
        self._keys[sequence] = key = tokens, next(self._arrivals)
        insort(self._line, (key, sequence))
        if sequence.ordered:
            self._rounds.setdefault(_round(sequence), {})[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if not (key := self._keys.pop(sequence, None)):
            return
        del self._line[bisect_left(self._line, key, key=lambda entry: entry[0])]
        self._blocked_since.pop(sequence, None)
        self._no_room_at.pop(sequence, None)
        if sequence.ordered:
            del (members := self._rounds[_round(sequence)])[sequence]
            if not members:
                del self._rounds[_round(sequence)]

    def may_pass(self, blocked: Sequence) -> bool:
        """It is first in line, and the pool has no room for it."""
        if blocked not in self._keys:  # it was preempted
            return False
        now = self._clock()
        return now < self._blocked_since.setdefault(blocked, now) + self._max_wait_s

    def note_no_room(self, sequence: Sequence, blocks_in_use: int) -> None:
        self._no_room_at[sequence] = blocks_in_use

    def past(self, slow: Sequence, tokens: int, blocks_in_use: int) -> Iterator[Sequence]:
        """Those that may go ahead of one with so many tokens to compute, the quickest first."""
        for (own, _), sequence in self._line[:_MOST_TRIED]:
            if own * OVERTAKING_RATIO > tokens:
                return
            if blocks_in_use >= self._no_room_at.get(sequence, math.inf):
                continue
            if not sequence.ordered or (
                sequence is next(iter(self._rounds[_round(sequence)]))
                and not (slow.ordered and _round(slow) == _round(sequence))
            ):
                yield sequence


def _round(sequence: Sequence) -> tuple[str, int]:
    return sequence.precedence.router, sequence.precedence.round
