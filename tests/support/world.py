"""A scheduler whose steps run against a model of the pool's memory."""

import math
import random
from collections import deque
from itertools import pairwise

import pytest

from volery.protos.api.request import BACKGROUND_BID, Precedence
from volery.protos.wire.block_hash import block_hash
from volery.workers.engine.execution.shared_prefixes import GroupFinder
from volery.workers.engine.scheduling.batching import make_scheduler
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence
from volery.workers.options import EngineOptions

B = 2


def next_token(history):
    return (sum(history) + len(history) // 3) % 2


class World:
    """Runs steps as a model would. A slot holds the whole history that its KV stands for."""

    def __init__(
        self,
        blocks=8,
        running=4,
        budget=16,
        lag=0,
        hash_block=block_hash,
        batching="fcfs",
        size=B,
        share_wait=math.inf,
        manager=BlockManager,
        drafts=0,
        tiers=None,
    ):
        """`drafts` is the chance that a guess is right. `tiers` makes a support.tiers.Movers."""
        self.blocks, self.now = manager(blocks, size, hash_block), 0
        self.movers = tiers and tiers(self)
        self.scheduler = make_scheduler(
            EngineOptions(batching=batching, share_wait_s=share_wait),
            self.blocks,
            lambda: self.now,
            max_running=running,
            max_step_tokens=budget,
            tiers=tiers and self.movers.tiers,
        )
        self.limits = running, budget
        self.lag = lag  # steps that are scheduled before an earlier one's tokens are recorded
        self.live, self.finished = [], []
        self.truth, self.scored, self.memory = {}, {}, {}
        self.in_flight = deque()
        self.computed, self.drafts, self.guessed, self._draws = 0, drafts, {}, random.Random(0)
        self.finder = GroupFinder(size, least_blocks=1)

    def add(
        self,
        prompt,
        max_tokens=1,
        namespace=b"",
        score=False,
        ordered=False,
        pinned=0,
        owner="",
        background=False,
        adapter="",
    ):
        sequence = Sequence(prompt, max_tokens, namespace, score)
        sequence.ordered, sequence.pinned_blocks = ordered, pinned
        sequence.owner, sequence.has_tenant = owner, not owner.startswith("#")
        sequence.precedence = Precedence(bid=BACKGROUND_BID * background)
        sequence.adapter = adapter
        self.scheduler.add(sequence)
        self.live.append(sequence)
        self.truth[sequence] = list(prompt)
        self.scored[sequence] = [] if score else list(range(len(prompt) - 1))
        return sequence

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def step(self):
        step = self.scheduler.schedule()
        if self.movers:
            step = self.movers.start_loads(step)
        waits = self.drafts and self._draws.random() < 0.7
        if waits and not self.in_flight:
            step = self.scheduler.batch.add_drafts(step, self._guess(step.chunks))
        chunks, num_tokens, copies = step
        assert len(chunks) <= self.limits[0]
        assert sum(chunk.end - chunk.start for chunk in chunks) == num_tokens <= self.limits[1]
        self._check_groups(chunks)
        self.now += 1
        self._copy(copies)
        self.in_flight.append((step, self._run(chunks)))
        while len(self.in_flight) > self.lag * (not waits):
            step, drawn = self.in_flight.popleft()
            accepted = {sequence: tokens for sequence, tokens in drawn if sequence in self.live}
            self.scheduler.update(step, accepted, 1)
            for sequence in accepted:
                if len(sequence.token_ids) == sequence.max_length:
                    self.cancel(sequence)
                    self.finished.append(sequence)
        if self.movers:
            self.movers.start_saves()
        return chunks

    def _guess(self, chunks):
        drafts = {}
        for chunk in chunks:
            if chunk.samples and chunk.end == chunk.start + 1 > chunk.sequence.num_prompt_tokens:
                text = self.truth[chunk.sequence].copy()
                for _ in range(self._draws.randrange(6)):
                    text.append(next_token(text) ^ (self._draws.random() > self.drafts))
                drafts[chunk.sequence] = text[chunk.end :]
        return drafts

    def _check_groups(self, chunks):
        members, starts, lens = self.finder.columns(chunks)
        assert sorted(members) == [place for place, shared in enumerate(lens) if shared]
        assert len(lens) == len(chunks)
        for first, last in pairwise(starts):
            group, size = members[first:last], self.blocks.block_size
            assert len(group) > 1
            assert all(lens[i] <= chunks[i].start == chunks[i].end - 1 for i in group)
            assert (
                len({chunks[i].sequence.block_ids[: lens[i] // size].tobytes() for i in group}) == 1
            )

    def _copy(self, copies):
        assert not copies

    def _history(self, sequence, i):
        return sequence.namespace, [*self.truth[sequence], *self.guessed.get(sequence, ())][: i + 1]

    def _slots(self, sequence, i):
        """Where token i has its KV."""
        return [(sequence.block_ids[i // self.blocks.block_size], i % self.blocks.block_size)]

    def _check_reads(self, chunk):
        for i in range(chunk.end):
            assert self.memory[self._slots(chunk.sequence, i)[0]] == self._history(
                chunk.sequence, i
            )

    def _run(self, chunks):
        self.guessed = {x.sequence: x.draft for x in chunks}
        tokens = [(x.sequence, i) for x in chunks for i in range(x.start, x.end)]
        writes = [(slot, self._history(*x)) for x in tokens for slot in self._slots(*x)]
        assert len(dict(writes)) == len(writes)
        self.memory.update(writes)
        self.computed += len(tokens)
        drawn = []
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            assert start < end
            self._check_reads(chunk)
            assert set(chunk.scored) <= set(range(start, end))
            self.scored[sequence] += chunk.scored
            if chunk.samples:
                truth, known = self.truth[sequence], end - len(chunk.draft)
                assert known == len(truth)
                for guess in (*chunk.draft, None):
                    truth.append(next_token(truth))
                    if truth[-1] != guess:
                        break
                drawn.append((sequence, truth[known:]))
        return drawn

    def check_accounts(self):
        held = len({b for s in self.live for b in s.block_ids})
        pinned = sum(s.pinned_blocks for s in self.live if not s.block_ids)
        assert held <= self.blocks.num_in_use <= (math.inf if self.movers else held + pinned)
        assert self.scheduler.num_running + self.scheduler.num_waiting == len(self.live)

    def drain(self):
        for _ in range(2000):
            if not (self.live or (self.movers and self.movers.under_way)):
                return
            self.step()
            self.check_accounts()
        pytest.fail("the sequences never finished")

    def hit(self, prompt, namespace=b""):
        sequence = self.add(prompt, namespace=namespace)
        self.drain()
        return sequence.num_cached_tokens
