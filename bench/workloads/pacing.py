"""When each request of a trace is sent. The simulator and the live replay both follow it."""

from collections import deque
from typing import NamedTuple

from volery.bench.workloads.traces import Trace


class Due(NamedTuple):
    seconds: float  # from now
    row: int


class Pacing:
    """Conversations start at the trace's times. With `concurrency`, one starts as soon as fewer
    are open, and stays open through its pauses. A lone request is a conversation of one turn."""

    def __init__(self, trace: Trace, concurrency: int | None) -> None:
        self._rows, self._concurrency = trace.rows, concurrency
        self._unstarted: deque[list[int]] = deque()  # each conversation's rows
        self._first_row: list[int] = []  # of each row's conversation
        self._followers: list[list[int]] = [[] for _ in trace.rows]
        self._num_awaited = [len(row.after) for row in trace.rows]
        conversations: dict[int | None, list[int]] = {}
        for index, row in enumerate(trace.rows):
            if row.conversation is None or row.conversation not in conversations:
                conversations[row.conversation] = []
                self._unstarted.append(conversations[row.conversation])
            (turns := conversations[row.conversation]).append(index)
            self._first_row.append(turns[0])
            for turn in row.after:
                self._followers[turns[turn]].append(index)
        self._num_unended = {turns[0]: len(turns) for turns in self._unstarted}

    def begin(self) -> list[Due]:
        count = min(self._concurrency or len(self._rows), len(self._unstarted))
        return [due for _ in range(count) for due in self._start_next()]

    def end(self, index: int) -> list[Due]:
        """What follows from a request's end. A refusal is an end too."""
        due = []
        for follower in self._followers[index]:
            self._num_awaited[follower] -= 1
            if not self._num_awaited[follower]:
                due.append(Due(self._rows[follower].pause, follower))
        self._num_unended[first := self._first_row[index]] -= 1
        if not self._num_unended[first] and self._unstarted:
            due += self._start_next()
        return due

    def _start_next(self) -> list[Due]:
        openings = [i for i in self._unstarted.popleft() if not self._rows[i].after]
        return [Due(0 if self._concurrency else self._rows[i].seconds, i) for i in openings]
