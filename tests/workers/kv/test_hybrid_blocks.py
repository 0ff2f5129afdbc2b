"""Windows' pages and snapshots, against a model of the pool's memory."""

import random
from array import array

import pytest

from volery.protos.wire.block_hash import block_hash, reusable_hashes
from volery.protos.wire.frames import CacheChanges
from volery.router.scheduling.index import PrefixIndex, WorkerIndex
from volery.workers.kv.sequence import Sequence

from support.hybrid_worlds import KINDS, Recurrent, Windowed
from support.world import B, World

each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def words(length, seed):
    return random.Random(seed).choices(range(2, 99), k=length)


@each_kind
def test_no_order_of_events_leaks_a_page_or_resumes_wrongly_or_misleads_the_router(kind):
    preemptions = hits = 0
    for seed in range(150):
        rng, collides = random.Random(seed), seed % 5 == 4
        world = kind(
            blocks=rng.choice([10, 14, 40]),
            budget=rng.choice([4, 7, 16]),
            lag=rng.choice([0, 1]),
            drafts=0.8 * (seed % 2),
            batching=rng.choice(["fcfs", "rule"]),
            hash_block=(lambda *x: block_hash(*x) % 7) if collides else block_hash,
            **{} if kind is Recurrent else {"window": rng.choice([1, 2, 5, 6, 15])},
        )
        blocks, past = world.blocks, [[0]]
        view = WorkerIndex(index := PrefixIndex(), blocks.resume_blocks)
        view.apply(CacheChanges(0, b"", whole=True))
        for _ in range(120):
            start = rng.choice(past)
            prompt = (
                start[: rng.choice([99, rng.randint(0, len(start))])]
                + rng.choices([0, 1], k=rng.randint(1, 5))
            )[: min(blocks.max_length, 36) - 1]
            if (action := rng.random()) < 0.25 and len(world.live) < 7:
                most = min(rng.randint(1, 8), blocks.max_length - len(prompt))
                own = {"score": rng.random() < 0.1, "pinned": rng.choice([0, 0, 4])}
                past.append(
                    world.truth[world.add(prompt, most, rng.choice([b"", b"", b"x"]), **own)]
                )
            elif action < 0.3 and world.live:
                world.cancel(rng.choice(world.live))
            else:
                world.step()
            if changes := blocks.changes.take():
                assert view.apply(changes)
            if not collides:
                hashes = reusable_hashes(b"", array("i", prompt), B)
                usable = blocks.num_cached_tokens(Sequence(prompt, 1)) // B
                assert (
                    view.match(hashes)
                    == usable
                    == max((n for n, _ in index.held(hashes)), default=0)
                )
                hits += bool(usable)
        world.drain()
        preemptions += world.scheduler.num_preemptions
        for pages in {blocks._pages, blocks._extra_pages}:
            assert (pages.num_in_use, any(pages.holders)) == (0, False)
            assert sorted(pages.take(pages.count)) == list(range(pages.count))
        left = (
            blocks._extras,
            blocks._by_page,
            blocks._index,
            blocks._demand,
            blocks._stops,
            blocks._prefilling,
        )
        assert not any(left)
        assert kind is not Recurrent or len(blocks._free_slots) == 4
    assert preemptions > 100
    assert hits > 2000


@each_kind
@pytest.mark.parametrize("budget", [6, 16, 200])
def test_requests_that_wait_together_compute_each_shared_prefix_once(kind, budget):
    world = kind(blocks=400, running=32, budget=budget)
    for i in range(32):
        world.add(words(40, 0) + [100 + i % 2] * 10 + [200 + i] * 7)
    world.drain()
    assert world.computed == 40 + 2 * 10 + 32 * 7


def test_a_branch_is_kept_from_its_second_sighting():
    world = Recurrent(blocks=400, budget=100)
    assert [world.hit(words(20, 0) + [100 + i] * 9) for i in range(3)] == [0, 0, 20]


@each_kind
def test_the_next_turn_goes_on_from_the_answers_end(kind):
    world = kind(blocks=400)
    first = world.add(words(21, 0), max_tokens=16)
    world.drain()
    assert world.hit(world.truth[first] + [7, 8]) == 36
    assert kind is not Recurrent or len(world.blocks._extras) < 6  # not one for each block


@pytest.mark.parametrize("full", [True, False])
def test_a_long_prompt_does_not_push_out_the_windows_that_are_wanted(full):
    world = Windowed(blocks=60, full=full)
    world.hit(short := words(13, 0))
    world.hit(words(160, 1))
    assert world.hit(short) == 12


def test_answers_snapshots_do_not_crowd_out_those_that_the_next_turns_need():
    """The pool has under two snapshots for each conversation, and history drops each answer."""

    def computed(kind, **settings):
        world = kind(blocks=1200, running=8, budget=400, **settings)
        histories = [words(20, i) for i in range(8)]
        for turn in range(4):
            for history in histories:
                world.add([*history, 1], max_tokens=12)
                history += words(4, turn)
            world.drain()
        return world.computed

    assert computed(Recurrent, snapshot_pages=80) == computed(World)


def test_two_equal_answers_leave_one_snapshot_between_them():
    world = Recurrent(blocks=400, budget=100)
    for _ in range(2):
        world.add(words(9, 0), max_tokens=40)
    world.drain()
    assert len(world.blocks._extras) < 6


def test_a_request_starts_once_windows_have_given_up_enough():
    world = Windowed(blocks=28, budget=200, running=5)
    for i in range(4):
        world.add(words(18, i), max_tokens=20)
    world.add(words(18, 9))
    for _ in range(6):
        world.step()
    assert (len(world.finished), world.scheduler.num_running) == (1, 4)


def test_a_block_that_a_draft_has_left_over_is_not_counted_as_room_for_a_window():
    for seed in range(40):
        world = Windowed(window=40, blocks=9 + seed % 5, drafts=0.6)
        world._draws.seed(seed)
        sequences = [world.add(words(3, i), max_tokens=12) for i in range(3)]
        world.drain()
        assert [list(x.token_ids) for x in sequences] == [world.truth[x] for x in sequences]
