"""Tiers' accounts, loads and saves, against a model of the memory that checks every read."""

import random
from collections import Counter
from functools import partial

import pytest

from volery.protos.api.request import KvPeer
from volery.protos.wire.frames import Place
from volery.workers.kv.tiers.rates import REMEMBERED_S
from volery.workers.kv.tiers.tier import Label, State, Tier

from support.hybrid_worlds import KINDS
from support.tiers import Movers
from support.world import B, World

ALL = {"plain": World} | KINDS
each_kind = pytest.mark.parametrize("kind", ALL.values(), ids=ALL)


def words(length, seed):
    return random.Random(seed).choices(range(2, 99), k=length)


def with_tiers(kind=World, blocks=24, **movers):
    return kind(blocks=blocks, tiers=partial(Movers, **movers))


def flush(world, prompts=6):
    for seed in range(50, 50 + prompts):
        world.hit(words(21, seed))


@each_kind
def test_cancelling_evicting_and_failing_in_mid_copy_leak_nothing_and_spoil_nothing(kind):
    seen = Counter()
    for seed in range(120):
        rng = random.Random(seed)
        if seed % 4 == 0:
            peer, past = {}, [[0]]
        movers = {"host": rng.choice([0, 8, 30, 200]), "disk": rng.choice([12, 200]), "seed": seed}
        movers |= {"pace": rng.choice([0.5, 0.9, 0.99]), "faults": rng.choice([0, 0.05])}
        world = kind(
            blocks=rng.choice([12, 16, 30]),
            budget=rng.choice([4, 7, 16]),
            lag=rng.choice([0, 1]),
            batching=rng.choice(["fcfs", "rule"]),
            drafts=rng.choice([0, 0.8]),
            share_wait=rng.choice([1, 99]),
            tiers=partial(Movers, peer=peer, **movers),
        )
        scheduler, tiers = world.scheduler, world.movers.tiers
        for _ in range(200):
            if (action := rng.random()) < 0.2 and len(world.live) < 7:
                start = rng.choice(past[-12:])
                prompt = start[: rng.choice([99, 99, rng.randint(0, len(start))])]
                prompt = [*prompt, *rng.choices([0, 1], k=rng.randint(1, 5))][:18]
                own = {"pinned": rng.choice([0, 0, 4]), "owner": rng.choice("aab")}
                own["background"] = seed % 3 == 0 and rng.random() < 0.5
                sequence = world.add(prompt, rng.randint(1, 5), rng.choice([b"", b"", b"x"]), **own)
                if rng.random() < 0.3:
                    sequence.peer = KvPeer("", 0, "", rng.randint(1, len(start) // B + 1))
                past.append(world.truth[sequence])
            elif action < 0.25 and world.live:
                victim = rng.choice([*scheduler._loading] or world.live)
                seen["cancelled in a load"] += victim in scheduler._loading
                world.cancel(victim)
            else:
                world.step()
            world.check_accounts()
        world.drain()
        seen += tiers.num_loaded
        for sequence in world.finished:
            assert list(sequence.token_ids) == world.truth[sequence]
        for pages in {world.blocks._pages, getattr(world.blocks, "_extra_pages", None)} - {None}:
            assert (pages.num_in_use, any(pages.holders)) == (0, False)
        assert not (tiers._loads or tiers._coming or any(tiers._rates._backlog.values()))
        for tier in tiers.tiers.values():
            ready = [x for x in tier.entries.values() if x.state is State.READY]
            slots = [slot for x in ready for slot in x.slots]
            assert len({*slots}) == len(slots) == tier.num_used <= tier.num_slots
            assert {x.label.name for x in ready} == tier.changes.held
            assert tier.make_room(tier.num_slots)
            assert not tier.entries
    assert min(seen[x] for x in (Place.HOST, Place.DISK, Place.PEER, "cancelled in a load")) > 30


@each_kind
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_turn_goes_on_from_its_answers_end_after_the_pool_has_lost_it(kind, tier):
    world = with_tiers(kind, blocks=30, **{tier: 2000})
    first = world.add(words(21, 0), max_tokens=8)
    world.drain()
    flush(world, 20)
    assert world.blocks.num_cached_tokens(first) < 20
    assert world.hit(world.truth[first] + [7, 8]) == 28
    assert world.hit(world.truth[first], b"another tenant") == 0


def test_requests_that_come_together_load_their_prefix_once():
    world = with_tiers(host=200, pace=0.7)
    world.hit([*words(20, 0), 0])
    flush(world)
    sequences = [world.add([*words(20, 0), own]) for own in range(3)]
    world.drain()
    assert [x.num_cached_tokens for x in sequences] == [20] * 3
    assert world.movers.tiers.num_loaded == {Place.HOST: 20}


def test_a_stuck_copy_holds_up_no_step_and_its_request_computes_instead():
    world = with_tiers(blocks=40, host=200)
    world.hit([*words(20, 0), 0])
    flush(world)
    world.movers.pace = 0
    stuck, twin = (world.add([*words(20, 0), own]) for own in (1, 2))
    other = world.add(words(3, 9), max_tokens=4)
    start = world.now
    while other in world.live:
        world.step()
    assert (world.now - start, stuck in world.live) == (4, True)
    for _ in range(12):
        world.step()
    assert (stuck in world.finished, twin in world.finished, stuck.num_cached_tokens) == (
        True,
        True,
        0,
    )


def test_a_tier_that_is_slower_than_computing_is_passed_over_but_tried_again():
    world = with_tiers(disk=2000)
    world.hit(prompt := [*words(20, 0), 0])
    flush(world)
    world.movers.tiers._rates.begin(Place.DISK, 10)
    world.movers.tiers._rates.end(Place.DISK, 10, 10, seconds=15)
    plan = partial(world.movers.tiers.plan, world.add(prompt), B)  # it computes a page a second
    assert not plan()
    world.now += REMEMBERED_S
    assert plan()


def filled(size, *chains):
    tier = Tier(Place.HOST, size)
    for chain in chains:
        for i in range(1, len(chain) + 1):
            key = chain[:i].encode()
            if not tier.touch(key) and (entry := tier.expect(Label(key, key[:-1], hash(key), 1))):
                tier.settle(entry, True)
    return tier


def test_the_least_recently_used_conversation_goes_from_its_end():
    tier = filled(7, "sabc", "sxyz")
    tier.touch(b"sabc")
    tier.make_room(2)
    assert sorted(tier.entries) == [b"s", b"sa", b"sab", b"sabc", b"sx"]
    assert sorted(filled(3, "abcde").entries) == [b"a", b"ab", b"abc"]


def test_heirs_get_whole_conversations_and_the_latest_first():
    a, b, c = ("s" + x * 70 for x in "abc")
    shares = filled(999, a, b, c, c[:-2] + "!").share_out(2)
    keys = [[label.key.decode() for label in share] for share in shares]
    assert [len(x) for x in keys] == [72, 141]
    assert (keys[0][-2:], keys[1][70], keys[1][-1]) == ([c[:-1], c], b, a)
