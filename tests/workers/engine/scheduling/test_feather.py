"""Feather's queue and stop policies in the real scheduler, with made-up step costs."""

import random
from array import array
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.workers.engine.execution.shared_prefixes import find_groups
from volery.workers.engine.scheduling.batching import make_queue
from volery.workers.engine.scheduling.feather.stopping import (
    Bandit,
    FixedRule,
    QLearning,
    State,
    StepFacts,
)
from volery.workers.engine.scheduling.scheduler import Scheduler
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

from support.engines import TOKENS, assert_idle, greedy, ids, load
from support.oracle import assert_greedy

LEARNERS = ["bandit", "q-learning"]
POLICIES = ["rule", *LEARNERS]
BLOCK = 256  # so a chunk is 1,024 tokens, and a long prompt is few blocks


class Worker:
    """A step takes 10 ms, and `mixing_s` more for each sequence if the batch has several groups."""

    def __init__(self, batching, blocks=4000, running=32, on_gpu=False, **settings):
        self.now, self.mixing_s, self.numbers = 0, 0, count(1000)
        pool = BlockManager(blocks, BLOCK)
        options = EngineOptions(batching=batching, shared_attention=False, **settings)
        queue = make_queue(options, pool, lambda: self.now, on_gpu)
        self.scheduler = Scheduler(pool, queue, running, max_step_tokens=10**6)
        self.started, self.prefilled = {}, 0

    def add(self, group=None, length=4096, out=8):
        """With no group, a prompt like no other."""
        first = next(self.numbers) if group is None else group
        sequence = Sequence(array("i", [first]) * length + array("i", [next(self.numbers)]), out)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        """Returns the first token of each sequence in the batch, which names its group."""
        chunks = (step := self.scheduler.schedule()).chunks
        groups = [chunk.sequence.token_ids[0] for chunk in chunks]
        seconds = 0.01 + self.mixing_s * len(groups) * (len(set(groups)) > 1)
        self.prefilled += sum(chunk.end - chunk.start - 1 for chunk in chunks)
        self.scheduler.update(step, {chunk.sequence: [0] for chunk in chunks}, seconds)
        for sequence in [chunk.sequence for chunk in chunks]:
            self.started.setdefault(sequence, self.now)
            if len(sequence.token_ids) == sequence.max_length:
                self.scheduler.remove(sequence)
        self.now += seconds
        return groups

    def drain(self):
        batches = []
        while self.scheduler.num_running or self.scheduler.num_waiting:
            batches.append(self.step())
        return batches

    def mixed_share(self, steps, draws):
        """Under a backlog of groups of 8, whose outputs differ in length."""
        mixed = 0
        for _ in range(steps):
            while self.scheduler.num_waiting < 24:
                group = next(self.numbers)
                for _ in range(8):
                    self.add(group, out=draws.randint(10, 13))
            mixed += len(set(self.step())) > 1
        return mixed / steps


@pytest.mark.parametrize("on_gpu", [False, True], ids=["prior adds", "prior stops"])
@pytest.mark.parametrize("batching", LEARNERS)
def test_a_learner_stops_where_mixing_is_dear_adds_where_it_is_free_and_follows(batching, on_gpu):
    worker, draws = Worker(batching, on_gpu=on_gpu, max_wait_s=0), random.Random(0)
    assert (worker.mixed_share(40, draws) < 0.5) == on_gpu, "it starts from its prior"
    for mixing_s in (0.01, 0, 0.01):
        worker.mixing_s = mixing_s
        worker.mixed_share(1200, draws)
        share = worker.mixed_share(2400, draws)  # exploring keeps it from 0 and 1
        assert share < 1 / 3 if mixing_s else share > 0.8


def test_learning_is_seeded():
    first, second = (Worker("q-learning").mixed_share(1500, random.Random(0)) for _ in range(2))
    assert 0 < first == second < 1


@pytest.mark.parametrize(
    ("batch", "lost", "waiting", "adds"),
    [(50, 1000, 0, True), (50, 1500, 9, False), (50, 1500, 10, True), (9, 2000, 0, True),
     (10, 2000, 10, False), (1, 2500, 99, False)],
)  # fmt: skip
def test_the_fixed_rule_is_the_authors(batch, lost, waiting, adds):
    assert FixedRule().adds(State(batch, lost, waiting, kept=0)) == adds


def test_the_rule_keeps_groups_apart_and_says_so():
    worker = Worker("rule")
    for group in [1, 2, 3] * 6:
        worker.add(group)
    assert worker.step() == [1] * 6
    queue = worker.scheduler.queue
    assert (queue.tip_tokens, queue.stop_share) == (4096, 1 / 7)
    assert worker.drain() == [[1] * 6] * 7 + [[2] * 6] * 8 + [[3] * 6] * 8


@pytest.mark.parametrize("copies", [1, 2, 3])
@pytest.mark.parametrize("batching", POLICIES)
def test_long_unrelated_prompts_still_fill_the_batch(batching, copies):
    worker = Worker(batching, on_gpu=True)
    for group in range(96 // copies):
        for _ in range(copies):
            worker.add(group, length=8192)
    assert {len(batch) for batch in worker.drain()} == {32}


@pytest.mark.parametrize("max_wait_s", [0, 0.7])
@pytest.mark.parametrize("batching", POLICIES)
def test_a_tight_pool_computes_each_prefix_once_even_when_all_are_overdue(batching, max_wait_s):
    def prefilled(batching):
        worker = Worker(batching, blocks=40, running=5, max_wait_s=max_wait_s)
        for group in list(range(8)) * 16:
            worker.add(group)
        worker.drain()
        return worker.prefilled / 4096

    assert prefilled(batching) == 8
    assert prefilled("fcfs") > 60


@pytest.mark.parametrize("arrivals", [2, 5], ids=["within capacity", "overloaded"])
@pytest.mark.parametrize("batching", POLICIES)
def test_a_lone_request_behind_an_endless_hot_prefix_starts_within_the_bound(batching, arrivals):
    def wait(max_wait_s):
        worker, lone = Worker(batching, running=16, on_gpu=True, max_wait_s=max_wait_s), None
        for _ in range(40):
            worker.add(1)
        for step in range(400):
            if step == 150:
                lone, since = worker.add(), worker.now
            for _ in range(arrivals):
                worker.add(1)
            worker.step()
        return worker.started.get(lone, worker.now) - since

    assert wait(1) <= 1
    assert wait(0) > 2, "without the bound it starves"


@pytest.mark.parametrize("batching", POLICIES)
def test_a_small_group_does_not_wait_for_the_whole_of_a_large_one(batching):
    worker = Worker(batching, running=16, max_wait_s=1)
    for _ in range(17):
        worker.add(1)
    worker.step()
    pair = [worker.add(2, length=8192) for _ in range(2)]
    for _ in range(600):
        worker.add(1)
    worker.drain()
    assert max(map(worker.started.get, pair)) <= 1 + 2 * 0.08  # and twice for a free place


@pytest.mark.parametrize("batching", LEARNERS)
def test_a_worker_that_keeps_up_keeps_nobody_waiting(batching):
    worker, draws, arrivals = Worker(batching, running=256), random.Random(0), {}
    for step in range(6000):
        if step % 20 == 0:
            arrivals |= {worker.add(step, out=draws.randint(60, 180)): worker.now for _ in range(4)}
        worker.step()
    assert max(worker.started[x] - at for x, at in arrivals.items()) == 0


@pytest.mark.parametrize("learner", [Bandit, QLearning])
def test_a_stop_that_never_gets_its_batch_counts_as_a_loss(learner):
    policy, choices = learner(FixedRule()), []
    for _ in range(200):
        choices.append(policy.adds(State(batch=8, lost=5000, waiting=8, kept=0)))
        policy.observe(StepFacts(batch=16, tip=0, seconds=0.01, decoding=True, ended=8))
        policy.overrule()
    assert (choices[0], sum(choices) > 180) == (False, True)


@pytest.mark.parametrize("batching", POLICIES)
def test_a_stop_does_not_hold_a_group_past_the_bound(batching):
    worker = Worker(batching, on_gpu=True, max_wait_s=1)
    for _ in range(8):
        worker.add(1, out=500)
    others = [worker.add(2) for _ in range(8)]
    worker.drain()
    assert 0.4 < max(map(worker.started.get, others)) <= 1


@pytest.mark.parametrize("shared_attention", [True, False])
@pytest.mark.parametrize("batching", ["fcfs", *POLICIES])
def test_the_tokens_are_the_same_under_every_policy(tiny, batching, shared_attention, monkeypatch):
    model, folder = tiny
    engine = load(
        folder,
        batching=batching,
        shared_attention=shared_attention,
        kv_tokens=600,
        max_step_tokens=99,
    )
    prompts = [
        ids(130 + 30 * group, group) + ids(1 + i, 9 + i) for i in range(5) for group in range(3)
    ]
    forward, grouped = Decoder.forward, []
    monkeypatch.setattr(
        Decoder, "forward", lambda *x: grouped.append(x[2][0].members is not None) or forward(*x)
    )
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(30)), strict=True):
        assert_greedy(model, prompt, output.token_ids, TOKENS)
    assert any(grouped) == shared_attention
    assert engine.usage().preemptions > 0
    assert_idle(engine)


@given(st.lists(st.text("abc", max_size=4), max_size=12), st.integers(1, 3))
def test_groups_share_their_blocks_and_save_as_much_as_any_choice_of_prefixes(texts, least):
    blocks = {}
    tables = [
        array("i", [blocks.setdefault(x[: i + 1], len(blocks)) for i in range(len(x))])
        for x in texts
    ]

    def most_saved(prefix):
        members = sum(text.startswith(prefix) for text in texts)
        here = (members - 1) * len(prefix) * (len(prefix) >= least)
        return max(here, sum(most_saved(prefix + letter) for letter in "abc")) if members > 1 else 0

    groups = find_groups(list(enumerate(tables)), least)
    assert sum(group.reads_saved for group in groups) == most_saved("")
    members = [member for group in groups for member in group.members]
    assert len(members) == len(set(members))
    for group in groups:
        assert (
            len(
                {
                    texts[member][: group.blocks].ljust(group.blocks, str(member % 10))
                    for member in group.members
                }
            )
            == 1
        )
