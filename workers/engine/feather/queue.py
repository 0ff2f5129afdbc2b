"""Feather's waiting queue: the tree's best candidate, the stop policy, and a bound on waiting.

After half of `max_wait_s` a request is overdue. One that shares its prefix with nobody then goes
next, taking turns with the others if there are many. Otherwise the oldest overdue request seeds a
*turn*: it and those of its group that are waiting at that moment go next, so a backlog is served
group by group and never falls back to first come, first served. A STOP holds an overdue request
for at most the other half.
"""

import math
from collections import OrderedDict
from collections.abc import Callable

from volery.workers.engine.blocks import BlockManager
from volery.workers.engine.feather.stopping import State, StepFacts, StopPolicy
from volery.workers.engine.feather.tree import ChunkedHashTree
from volery.workers.engine.queue import Queue
from volery.workers.engine.sequence import Sequence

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
        # A waiting sequence is in one of these four, oldest first.
        self._recent: OrderedDict[Sequence, float] = OrderedDict()  # with when it is due
        self._loners: Line = OrderedDict()
        self._overdue: Line = OrderedDict()
        self._turn: Line = OrderedDict()
        self._seed: Sequence | None = None  # the only one of a turn that a STOP may hold
        self._loner_was_last = False
        self._held_since: float | None = None
        self._running: set[Sequence] = set()
        self._resuming: set[Sequence] = set()
        self._num_ended = self._num_decisions = self._num_stops = 0

    @property
    def tip_tokens(self) -> int:
        return self._tree.tip * self._chunk_tokens

    @property
    def stop_share(self) -> float:
        return self._num_stops / max(self._num_decisions, 1)

    def __len__(self) -> int:
        return len(self._recent) + len(self._loners) + len(self._overdue) + len(self._turn)

    def add(self, sequence: Sequence) -> None:
        keys = self._blocks.prompt_hashes(sequence)[CHUNK_BLOCKS - 1 :: CHUNK_BLOCKS]
        self._tree.insert(sequence, keys)
        self._recent[sequence] = self._clock() + self._half_wait

    def put_back(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._resuming.add(sequence)
        self._tree.put_back(sequence)
        self._turn[sequence] = None
        self._turn.move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
            self._num_ended += 1
        self._leave_line(sequence)
        self._tree.remove(sequence)

    def next(self) -> Sequence | None:
        now = self._clock()
        candidate = self._candidate(now)
        held_too_long = self._held_since is not None and now - self._held_since >= self._half_wait
        forced = held_too_long or candidate in self._loners
        forced |= candidate in self._turn and candidate is not self._seed
        if forced or not (state := self._at_stake(candidate)) or self._policy.adds(state):
            return candidate
        self._num_stops += 1
        self._num_decisions += 1
        self._held_since = now if self._held_since is None else self._held_since
        return None

    def start(self, sequence: Sequence) -> None:
        self._loner_was_last = sequence in self._loners
        self._held_since = None
        self._num_decisions += 1
        self._leave_line(sequence)
        self._running.add(sequence)
        self._tree.add(sequence)

    def observe(self, seconds: float, decoding: bool) -> None:
        self._policy.observe(
            StepFacts(len(self._running), self.tip_tokens, seconds, decoding, self._num_ended)
        )
        self._num_ended = 0

    def _candidate(self, now: float) -> Sequence:
        while self._recent and next(iter(self._recent.values())) <= now:
            sequence, _ = self._recent.popitem(last=False)
            alone = self._tree.effect(sequence).group_size == 1
            (self._loners if alone else self._overdue)[sequence] = None
        if self._overdue and not self._turn:
            self._seed = next(iter(self._overdue))
            for sequence in self._tree.group(self._seed):
                if sequence not in self._loners:
                    self._leave_line(sequence)
                    self._turn[sequence] = None
        if self._turn and (
            not self._loners or self._loner_was_last or next(iter(self._turn)) in self._resuming
        ):
            return next(iter(self._turn))
        return next(iter(self._loners)) if self._loners else self._tree.find_best()

    def _at_stake(self, candidate: Sequence) -> State | None:
        """None if a STOP could gain nothing.

        A batch that is mixed already has no tip to lose. The question then is whether the
        candidate's group is worth a batch of its own.
        """
        effect, batch = self._tree.effect(candidate), len(self._running)
        if not batch or (effect.kept and not effect.lost):
            return None
        lost = effect.lost
        if batch < LEAST_BATCH or not lost:
            batch, lost = effect.group_size, effect.group_depth - effect.kept
        if batch < LEAST_BATCH or lost < LEAST_CHUNKS:
            return None
        tokens = self._chunk_tokens
        return State(batch, lost * tokens, effect.waiting, effect.kept * tokens)

    def _leave_line(self, sequence: Sequence) -> None:
        self._resuming.discard(sequence)
        if sequence is self._seed:
            self._seed = None
        self._recent.pop(sequence, None)
        for line in (self._loners, self._overdue, self._turn):
            line.pop(sequence, None)
