"""Feather's waiting queue: the tree's best candidate, the stop policy, and a bound on waiting.

After half of `max_wait_s` a request is overdue, and no STOP holds it. One that shares its prefix
with nobody goes next, alternating with the others. Otherwise the first overdue request seeds a
*turn* for those of its group that are waiting, so a backlog is served group by group and never
falls back to first come, first served. While others are overdue, a turn lasts for at most the other
half of the bound, and what is left of its group then goes to the back of the line.

While any request of an auctioned round waits, the order of arrival binds, and the policy decides
only when to stop.
"""

import math
from collections import OrderedDict
from collections.abc import Callable

from volery.workers.arrivals import Arrivals
from volery.workers.engine.scheduling.feather.stopping import State, StepFacts, StopPolicy
from volery.workers.engine.scheduling.feather.tree import ChunkedHashTree
from volery.workers.engine.scheduling.queue import Queue
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence

CHUNK_BLOCKS = 4

# A STOP is considered only for the sake of this many requests that share this many more tokens.
# That is what keeps the batch from collapsing on unrelated prompts.
LEAST_BATCH = 4
LEAST_CHUNKS = 4

Line = OrderedDict[Sequence, None]


class FeatherQueue(Queue):
    def __init__(
        self,
        blocks: BlockManager,
        policy: StopPolicy,
        clock: Callable[[], float],
        max_wait_s: float = math.inf,
    ) -> None:
        self._blocks, self._policy, self._clock = blocks, policy, clock
        self._half_wait = max_wait_s / 2
        self._chunk_tokens = CHUNK_BLOCKS * blocks.block_size
        self._tree: ChunkedHashTree[Sequence] = ChunkedHashTree()
        # A waiting sequence is in one of these five, oldest first.
        self._recent: OrderedDict[Sequence, float] = OrderedDict()  # with when it is due
        self._loners: Line = OrderedDict()
        self._overdue: Line = OrderedDict()
        self._turn: Line = OrderedDict()
        self._preempted: Line = OrderedDict()
        self._lines = self._loners, self._overdue, self._turn, self._preempted
        self._arrivals: Arrivals[Sequence] = Arrivals()  # all five but the preempted
        self._num_ordered = 0  # of the arrivals
        self._turn_ends = math.inf  # until its first member starts
        self._last_line: Line | None = None  # of the latest start; None if it was not overdue
        self._num_ended = self._num_decisions = self._num_stops = 0

    @property
    def tip_tokens(self) -> int:
        return self._tree.tip * self._chunk_tokens

    @property
    def stop_share(self) -> float:
        return self._num_stops / max(self._num_decisions, 1)

    def __len__(self) -> int:
        return len(self._recent) + sum(map(len, self._lines))

    def add(self, sequence: Sequence) -> None:
        keys = self._blocks.prompt_hashes(sequence)[CHUNK_BLOCKS - 1 :: CHUNK_BLOCKS]
        self._tree.insert(sequence, keys)
        self._recent[sequence] = self._clock() + self._half_wait
        self._arrivals.add(sequence, sequence.precedence)
        self._num_ordered += sequence.ordered

    def put_back(self, sequence: Sequence) -> None:
        self._tree.put_back(sequence)
        self._preempted[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._num_ended += sequence in self._tree.running
        self._stop_waiting(sequence)
        self._tree.remove(sequence)

    def next(self) -> Sequence | None:
        if self._preempted:
            return next(reversed(self._preempted))
        if self._num_ordered:
            candidate = next(iter(self._arrivals))
            if self._recent.get(candidate, -math.inf) <= self._clock():
                return candidate
        elif overdue := self._next_overdue():
            return overdue
        else:
            candidate = self._tree.find_best()
        if not (state := self._at_stake(candidate)) or self._policy.adds(state):
            return candidate
        self._num_stops += 1
        self._num_decisions += 1
        return None

    def start(self, sequence: Sequence) -> None:
        if self._recent.get(sequence, -math.inf) <= self._clock():
            self._policy.overrule()
        if sequence in self._turn and self._turn_ends == math.inf:
            self._turn_ends = self._clock() + self._half_wait
        self._last_line = next((line for line in self._lines if sequence in line), None)
        self._num_decisions += 1
        self._stop_waiting(sequence)
        self._tree.add(sequence)

    def observe(self, seconds: float, decoding: bool) -> None:
        self._policy.observe(
            StepFacts(len(self._tree.running), self.tip_tokens, seconds, decoding, self._num_ended)
        )
        self._num_ended = 0

    def _next_overdue(self) -> Sequence | None:
        now = self._clock()
        while self._recent and next(iter(self._recent.values())) <= now:
            sequence, _ = self._recent.popitem(last=False)
            alone = self._tree.group_size(sequence) == 1
            (self._loners if alone else self._overdue)[sequence] = None
        if self._turn and self._overdue and now >= self._turn_ends:
            for sequence in [*self._tree.group(next(iter(self._turn))), *self._turn]:
                if sequence in self._turn or sequence in self._overdue:
                    self._move(sequence, self._overdue)
        if self._overdue and not self._turn:
            self._turn_ends = math.inf
            seed = next(iter(self._overdue))
            if self._last_line is None and (best := self._tree.find_best()) in self._overdue:
                seed = best  # the first turn does not cut the group that is being served
            for sequence in self._tree.group(seed):
                if sequence not in self._loners:
                    self._move(sequence, self._turn)
        loner_next = self._loners and not (self._turn and self._last_line is self._loners)
        return next(iter(self._loners if loner_next else self._turn), None)

    def _at_stake(self, candidate: Sequence) -> State | None:
        """None if a STOP could gain nothing, or would only delay a worker that is keeping up.

        A batch that is mixed already has no tip to lose. The question then is whether the
        candidate's group is worth a batch of its own.
        """
        effect, batch = self._tree.effect(candidate), len(self._tree.running)
        if not batch or 2 * len(self) < batch or (effect.kept and not effect.lost):
            return None
        lost = effect.lost
        if batch < LEAST_BATCH or not lost:
            batch, lost = effect.group_size, effect.group_depth - effect.kept
        if batch < LEAST_BATCH or lost < LEAST_CHUNKS:
            return None
        tokens = self._chunk_tokens
        return State(batch, lost * tokens, effect.waiting, effect.kept * tokens)

    def _move(self, sequence: Sequence, line: Line) -> None:
        self._leave_line(sequence)
        line[sequence] = None

    def _stop_waiting(self, sequence: Sequence) -> None:
        self._leave_line(sequence)
        if self._arrivals.remove(sequence):
            self._num_ordered -= sequence.ordered

    def _leave_line(self, sequence: Sequence) -> None:
        self._recent.pop(sequence, None)
        for line in self._lines:
            line.pop(sequence, None)
