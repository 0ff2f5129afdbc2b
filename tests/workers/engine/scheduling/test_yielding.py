"""Background sequences use all of a worker, and give it up to any other."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.world import World

policies = pytest.mark.parametrize("batching", ["fcfs", "bandit"])


def backlog(world, count, max_tokens=30):
    return [world.add([7, i], max_tokens, background=True) for i in range(count)]


def assert_all_end_well(world):
    world.drain()
    assert all(list(x.token_ids) == world.truth[x] for x in world.finished)
    assert world.blocks.num_in_use == 0


@policies
def test_it_fills_the_batch_and_newcomers_take_their_places_in_the_next_step(batching):
    world = World(blocks=2000, running=8, budget=64, batching=batching)
    rows = backlog(world, 24)
    assert len(world.step()) == 8
    others = [world.add([9, i], 5) for i in range(3)]
    assert {x.sequence for x in world.step()} == {*rows[:5], *others}
    assert_all_end_well(world)
    assert world.scheduler.num_preemptions == 3


@policies
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("before", range(3, 12))
def test_newcomers_take_its_blocks_within_two_steps(batching, lag, before):
    world = World(blocks=64, running=64, budget=128, lag=lag, batching=batching)
    backlog(world, 60)
    for _ in range(before):
        world.step()
    other = world.add(range(100, 160), 20)
    assert other in [x.sequence for _ in range(2) for x in world.step()]
    while other.num_tokens < other.max_length:
        assert other in [x.sequence for x in world.step()], "it is never the one to give way"
    assert_all_end_well(world)


@policies
def test_a_long_background_prompt_gets_what_is_left_of_a_step(batching):
    world = World(blocks=2000, budget=16, batching=batching)
    row = world.add(range(60), background=True)
    world.step()
    other = world.add(range(100, 140))
    shares = [{x.sequence: x.end - x.start for x in world.step()} for _ in range(3)]
    assert shares == [{other: 15, row: 1}, {other: 15, row: 1}, {other: 10, row: 6}]
    assert_all_end_well(world)


arrivals = st.tuples(st.integers(1, 10), st.integers(1, 6), st.booleans(), st.sampled_from("ab"))


@policies
@given(st.lists(st.one_of(arrivals, st.none(), st.integers(0, 20)), max_size=50), st.booleans())
def test_any_mix_ends_with_the_right_tokens(batching, history, lag):
    """A tuple arrives, None is a step, and an integer cancels."""
    world = World(blocks=10, running=3, budget=6, lag=lag, batching=batching, share_wait=1)
    for event in history:
        if event is None:
            world.step()
        elif isinstance(event, tuple):
            length, max_tokens, background, owner = event
            world.add([length % 2] * length, max_tokens, owner=owner, background=background)
        elif world.live:
            world.cancel(world.live[event % len(world.live)])
        world.check_accounts()
    assert_all_end_well(world)
