"""The scheduler and the block manager, against a model of the pool's memory."""

import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.protos.wire.block_hash import block_hash, cache_namespace
from volery.workers.kv.sequence import Sequence

from support.world import B, World

arrivals = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=9),
    st.integers(1, 7),
    st.sampled_from([b"", b"", b"other"]),
    st.sampled_from([False, False, True]),
    st.booleans(),
    st.sampled_from([0, 0, 0, 1, 4]),
    st.sampled_from(["a", "a", "a", "b", "#c"]),
)
# A tuple arrives, an integer cancels that live sequence, and None is a step.
events = st.lists(
    st.one_of(arrivals, arrivals, st.integers(0, 9), st.none(), st.none()), min_size=15, max_size=70
)
hashes = st.sampled_from([block_hash, lambda parent, tokens: 7, lambda parent, tokens: tokens[0]])
policies = st.sampled_from(["fcfs", "rule", "bandit", "q-learning"])


@settings(max_examples=1000)
@given(
    events,
    st.integers(8, 14),
    st.integers(1, 6),
    st.integers(1, 12),
    st.integers(0, 1),
    hashes,
    policies,
    st.integers(2, 4),
    st.sampled_from([0, 1, 3, math.inf]),
    st.sampled_from([0, 0.8]),
)
def test_no_history_leaks_frees_twice_or_reads_the_wrong_kv(
    history, blocks, running, budget, lag, hash_block, batching, size, share_wait, drafts
):
    blocks = -(-blocks * 2 // size)
    world = World(
        blocks, running, budget, lag, hash_block, batching, size, share_wait, drafts=drafts
    )
    for event in history:
        if event is None:
            world.step()
        elif isinstance(event, tuple):
            world.add(*event)
        elif world.live:
            world.cancel(world.live[event % len(world.live)])
        world.check_accounts()
    world.drain()

    for sequence in world.finished:
        assert list(sequence.token_ids) == world.truth[sequence]
        assert world.scored[sequence] == list(range(sequence.num_prompt_tokens - 1))
    # A leaked block would be missing from the whole pool, and one freed twice would be there twice.
    whole = Sequence([5] * blocks * size, 0)
    assert world.blocks.admit(whole)
    assert sorted(whole.block_ids) == list(range(blocks))
    assert not world.blocks.admit(Sequence([6], 1))


@pytest.mark.parametrize("budget", [3, 100])
def test_a_cold_prefix_is_computed_once(budget):
    world = World(blocks=30, running=8, budget=budget)
    for own in range(8):
        world.add([*range(20), 100 + own])
    world.drain()
    assert world.computed == 20 + 8


@pytest.mark.parametrize(("pinned", "hit"), [(0, 0), (2, 4)])
def test_a_pinned_prefix_outlasts_the_work_ahead_of_it(pinned, hit):
    world = World(blocks=8, running=1)
    world.hit([1, 2, 3, 4, 0])
    for first in (10, 20):
        world.add(range(first, first + 10))
    last = world.add([1, 2, 3, 4, 9], pinned=pinned)
    world.drain()
    assert last.num_cached_tokens == hit


@pytest.mark.parametrize("batching", ["rule", "bandit", "q-learning"])
def test_feather_regroups_a_round_unless_somebody_bid(batching):
    for ordered, expected in ((False, [0, 2, 1, 3]), (True, [0, 1, 2, 3])):
        world = World(blocks=60, running=1, batching=batching)
        round_ = [world.add([i % 2] * 8 + [10 + i], ordered=ordered) for i in range(4)]
        world.drain()
        assert [round_.index(sequence) for sequence in world.finished] == expected


def test_a_long_prompt_shares_its_steps_with_decoding():
    world = World(blocks=30, budget=5)
    short = world.add([1], max_tokens=10)
    world.step()
    long = world.add(range(2, 22))
    for start in range(0, 20, 4):
        chunks = [(c.sequence, c.end - c.start) for c in world.step()]
        assert chunks == [(short, 1), (long, 4)], start


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    world = World(blocks=6)
    first, second = [1, 2, 3, 4, 0], [5, 6, 7, 8, 0]
    assert [world.hit(first), world.hit(second), world.hit(first)] == [0, 0, 4]
    world.hit([9, 9, 9, 9, 0])  # two blank blocks, and one more
    assert [world.hit(first), world.hit(second)] == [4, 2]


@pytest.mark.parametrize("batching", ["fcfs", "bandit"])
def test_the_youngest_is_preempted_and_resumes_before_newcomers(batching):
    world = World(blocks=6, batching=batching)
    old, young = world.add([1, 2, 3], 8), world.add([4, 5, 6], 8)
    while not world.scheduler.num_preemptions:
        world.step()
    assert old.block_ids
    assert not young.block_ids
    newcomer = world.add([7], 11)
    world.drain()
    assert world.finished == [old, young, newcomer]


@pytest.mark.parametrize("hash_block", [block_hash, lambda parent, tokens: 7, lambda _, t: t[0]])
def test_equal_tokens_after_different_prefixes_are_not_shared(hash_block):
    x, y, z = [1, 1], [2, 2], [3, 3]
    world = World(blocks=20, hash_block=hash_block)
    assert [world.hit([*x, *z, 0]), world.hit([*y, 0]), world.hit([*z, 0])] == [0, 0, 0]
    assert world.hit([*y, *z, 0]) <= B
    assert world.hit([*x, 0]) == B


def test_namespaces_whose_fields_run_together_stay_apart():
    world, prompt = World(blocks=20), [1, 2, 3, 4, 5]
    fields = [("m", "ab", "c"), ("m", "a", "bc"), ("ma", "b", "c"), ("m", "ab", "c")]
    assert [world.hit(prompt, cache_namespace(*f)) for f in fields] == [0, 0, 0, 4]


def test_identical_generations_leave_one_copy_in_the_cache():
    world = World(blocks=30)
    for _ in range(3):
        world.add([1], max_tokens=8)
    world.drain()
    assert world.blocks.num_cached == 4


def test_attention_groups_follow_the_sequences_that_come_and_go():
    world = World(blocks=400, running=64, budget=400)

    def groups():
        world.step()
        _, starts, lens = world.finder.columns(world.step())
        return sorted(b - a for a, b in pairwise(starts)), set(lens)

    first = [world.add([1, 2, 3, 4, 100 + own], 20) for own in range(20)]
    assert groups() == ([20], {4})
    world.cancel(first[3])
    world.add([1, 2, 3, 4, 200], 20)
    assert groups() == ([20], {4})
    for own in range(20):  # a longer prefix, which saves more than one group of 40 would
        world.add([*range(1, 13), 300 + own], 20)
    assert groups() == ([20], {0, 12})


def test_right_drafts_save_steps_and_wrong_ones_change_no_token():
    def run(drafts):
        world = World(blocks=60, drafts=drafts)
        sequences = [world.add([1, 0, first], max_tokens=30) for first in range(3)]
        world.drain()
        return world.now, [sequence.token_ids for sequence in sequences]

    (plain_steps, expected), (steps, right), (_, wrong) = map(run, (0, 1, 0.01))
    assert right == wrong == expected
    assert steps < 0.6 * plain_steps


def first_token_steps(world, *sequences):
    steps = {}
    while world.live:
        world.step()
        for x in sequences:
            if len(x.token_ids) > x.num_prompt_tokens:
                steps.setdefault(x, world.now)
    return [steps[x] for x in sequences]


def test_a_cached_turn_is_not_held_behind_a_long_cold_prompt():
    world = World(blocks=400, budget=16, batching="bandit")
    world.hit(history := [*range(100)])
    cold = world.add(range(200, 520))
    world.step()
    start, turn = world.now, world.add([*history, 7, 8, 9])
    assert [x - start for x in first_token_steps(world, turn, cold)] == [1, 20]


def test_a_stream_of_short_prompts_at_most_doubles_a_long_ones_time():
    world = World(blocks=400, budget=16, running=8, batching="bandit")
    cold = world.add(range(200, 360))
    while cold in world.live:
        world.step()
        world.add([1000 + world.now] * 4), world.add([2000 + world.now] * 4)
    assert 15 < world.now <= 20


def test_short_prompts_pass_one_that_waits_for_room_but_not_for_ever():
    world = World(blocks=50, budget=16, running=8, batching="bandit")
    world.add([1] * 8, max_tokens=8)
    world.step()
    cold = world.add(range(200, 296))
    for _ in range(6):  # it is overdue, and so first in line
        world.add([1000 + world.now] * 6, max_tokens=4)
        world.step()
    passed = 0
    while not cold.block_ids:
        world.add([1000 + world.now] * 6, max_tokens=4)
        passed += sum(not x.start and x.sequence is not cold for x in world.step())
    assert passed > 2
    assert world.now < 25


def test_nobody_passes_a_long_prompt_of_its_own_auctioned_round():
    world = World(blocks=400, budget=16, batching="bandit")
    cold, short = world.add(range(200, 360), ordered=True), world.add([1, 2], ordered=True)
    first, second = first_token_steps(world, cold, short)
    assert first <= second


def test_a_prompt_that_extends_a_long_one_waits_for_it_and_computes_none_of_it_again():
    world = World(blocks=400, budget=16, batching="bandit")
    world.hit([*range(60), 0])
    world.add(range(300)), world.add([*range(80), 0]), world.drain()
    assert world.computed == 61 + 240 + 1
