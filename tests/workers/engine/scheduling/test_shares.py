"""Owners share the running batch. A step takes one second of the world's clock."""

from collections import Counter

import pytest

from support.world import World

WAIT = 2
policies = pytest.mark.parametrize("batching", ["fcfs", "rule", "bandit", "q-learning"])


def running(world, steps):
    for _ in range(steps):
        chunks = world.step()
    return Counter(chunk.sequence.owner for chunk in chunks)


def crowd(world, owner, count, max_tokens=40):
    return [world.add([ord(owner[-1]), i], max_tokens, owner=owner) for i in range(count)]


@policies
def test_one_tenant_gets_the_whole_batch_until_others_come(batching):
    world = World(blocks=2000, running=12, budget=64, batching=batching, share_wait=WAIT)
    crowd(world, "a", 36)
    assert (running(world, 5), world.scheduler.num_preemptions) == ({"a": 12}, 0)
    crowd(world, "b", 36)
    assert running(world, WAIT + 8) == {"a": 6, "b": 6}
    crowd(world, "c", 2)
    assert running(world, WAIT + 4) == {"a": 5, "b": 5, "c": 2}
    preemptions = world.scheduler.num_preemptions
    running(world, 10)
    assert world.scheduler.num_preemptions == preemptions, "equal shares are left alone"
    world.drain()
    assert all(list(x.token_ids) == world.truth[x] for x in world.finished)


@policies
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("owners", [("a", "b"), ("#a", "#b")], ids=["tenants", "requests"])
@pytest.mark.parametrize(("blocks", "places"), [(2000, 8), (64, 64)], ids=["places", "blocks"])
def test_a_newcomer_starts_within_the_bound(batching, lag, owners, blocks, places):
    world = World(blocks, places, 64, lag, batching=batching, share_wait=WAIT)
    crowd(world, owners[0], 96, max_tokens=30)
    running(world, 6)
    newcomer, start = world.add(range(200, 220), owner=owners[1]), world.now
    while newcomer not in world.finished:
        world.step()
    assert world.now - start <= 2 * WAIT + 2


def test_requests_of_a_few_choices_are_not_split_for_each_other():
    world = World(blocks=4000, running=64, budget=256, share_wait=WAIT)
    for number in range(32):
        crowd(world, f"#{number}", 4)
    running(world, 20)
    assert world.scheduler.num_preemptions == 0
