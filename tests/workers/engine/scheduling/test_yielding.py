"""Background sequences use all of a worker, and give it up to any other."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.workers.engine.scheduling.adapters import AdapterSlots

from support.tiers import Movers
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
    assert world.scheduler.num_preemptions == 0, "it says nothing of the pool's size"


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


arrivals = st.tuples(
    st.integers(1, 10),
    st.integers(1, 6),
    st.booleans(),
    st.sampled_from("ab"),
    st.sampled_from(["", *"ABC"]),
)


@policies
@pytest.mark.parametrize("tiers", [None, lambda x: Movers(x, host=8, disk=30, pace=0.5)])
@given(st.lists(st.one_of(arrivals, st.none(), st.integers(0, 20)), max_size=50), st.booleans())
def test_any_mix_ends_with_the_right_tokens(batching, tiers, history, lag):
    """A tuple arrives, None is a step, and an integer cancels."""
    world = WithAdapters(
        2, blocks=10, running=3, budget=6, lag=lag, batching=batching, share_wait=1, tiers=tiers
    )
    for event in history:
        if event is None:
            world.step()
        elif isinstance(event, tuple):
            length, max_tokens, background, owner, adapter = event
            world.add(
                [length % 2] * length,
                max_tokens,
                owner=owner,
                background=background,
                adapter=adapter,
            )
        elif world.live:
            world.cancel(world.live[event % len(world.live)])
        world.check_accounts()
    assert_all_end_well(world)


class WithAdapters(World):
    """Each step must find its sequences' adapters in their slots."""

    def __init__(self, slots, **options):
        super().__init__(**options)
        self.scheduler.adapters, self.device = AdapterSlots(slots), {-1: ""}

    def _run(self, chunks):
        self.device |= self.scheduler.adapters.take_unloaded()
        assert all(self.device[x.sequence.adapter_slot] == x.sequence.adapter for x in chunks)
        return super()._run(chunks)


@policies
@pytest.mark.parametrize("is_running", [False, True])
def test_it_gives_up_its_adapters_slot_in_the_next_step(batching, is_running):
    world = WithAdapters(1, blocks=200, batching=batching)
    row = world.add([5, 5], 30, adapter="A", background=True)
    if is_running:
        assert [x.sequence for x in world.step()] == [row]
    others = {world.add([1], 9), world.add([6, 6], 5, adapter="B")}
    assert {x.sequence for x in world.step()} == others
    assert_all_end_well(world)


def test_it_keeps_no_slot_busy_once_the_others_on_its_adapter_have_ended():
    world = WithAdapters(1, blocks=200)
    world.add([5], 30, adapter="A", background=True)
    world.add([6], 1, adapter="A")
    waiting = world.add([7], 5, adapter="B")
    assert len(world.step()) == 2
    assert [x.sequence for x in world.step()] == [waiting]
    assert_all_end_well(world)


def test_an_idle_slot_is_taken_before_a_borrowed_one():
    world = WithAdapters(2, blocks=200)
    row = world.add([5], 30, adapter="A", background=True)
    world.step()
    for adapter in "BC":
        other = world.add([6], 1, adapter=adapter)
        assert {x.sequence for x in world.step()} == {row, other}
