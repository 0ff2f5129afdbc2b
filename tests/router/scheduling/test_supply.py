"""Placement among tiers, and rounds that pass a long prompt."""

from array import array

from volery.protos.api.request import KvPeer
from volery.protos.wire.frames import CacheChanges, Load, Place

from support.dispatchers import BLOCK, STEP, Dispatching, hashes_of

HISTORY = [*range(400)]
COSTS = (0.1, 0.3, 0.5)


def with_tiers(*holdings, costs=COSTS, **options):
    """Each worker holds the history's first so many tokens in each of some places."""
    world = Dispatching(len(holdings), **options)
    for view, places in zip(world.all, holdings, strict=True):
        view.about = view.about._replace(peer=KvPeer(view.id, 1, "secret"))
        view.report(Load(source_costs=costs))
        for place, tokens in places.items():
            names = array("Q", hashes_of([*HISTORY[:tokens], 0])).tobytes()
            view.caches[place].apply(CacheChanges(0, names, whole=True))
    return world


def placed(world):
    assignment = world.submit(HISTORY).assignment
    peer = assignment.peer
    return assignment.worker_id, assignment.uncached_tokens, peer and (peer.host, peer.blocks)


def test_a_hit_beats_a_load_which_beats_the_disk_which_beats_a_fetch():
    holdings = [{}, {Place.DISK: 400}, {Place.HOST: 400}, {Place.DEVICE: 400, Place.HOST: 400}]
    for count in (2, 3, 4):
        assert placed(with_tiers(*holdings[:count])) == (f"w{count - 1}", 1, None)


def test_a_conversation_leaves_a_busy_worker_and_takes_its_prefix_along():
    world = with_tiers({Place.DEVICE: 400, Place.HOST: 400}, {Place.HOST: 40})
    world.all[0].open_tokens = 600
    assert placed(world) == ("w0", 1, None)
    world.all[0].open_tokens = 1200
    assert placed(world) == ("w1", 1, ("w0", 400 // BLOCK))


def test_it_leaves_a_worker_whose_pool_has_no_room_for_it():
    world = with_tiers({Place.HOST: 400}, {})
    world.all[0].open_tokens = 700
    assert placed(world) == ("w0", 1, None)
    world.all[0].report(Load(kv_blocks_in_use=10**6 // BLOCK, source_costs=COSTS))
    assert placed(world) == ("w1", 1, ("w0", 400 // BLOCK))


def test_a_network_that_is_slower_than_computing_is_not_used():
    world = with_tiers({Place.HOST: 400}, {}, costs=(0.1, 0.3, 1.5))
    world.all[0].open_tokens = 5000
    assert placed(world) == ("w1", 401, None)


def test_a_draining_worker_is_fetched_from_and_names_its_heirs():
    world = with_tiers({}, {Place.HOST: 400}, {})
    world.dispatcher.drain(world.all[1])
    assert placed(world) == ("w0", 1, ("w1", 400 // BLOCK))
    bequests = [[(x.peer.host, x.heir, x.heirs) for x in view.bequests] for view in world.all]
    assert bequests == [[("w1", 0, 2)], [], [("w1", 1, 2)]]


def test_short_prompts_pass_a_long_one_in_bounded_amounts_and_another_long_one_does_not():
    world = Dispatching(1)
    long, second = world.submit(own=20 * STEP), world.submit(own=20 * STEP)
    short = [world.submit(own=STEP // 2) for _ in range(6)]
    assert world.sent == [long, *short[:4]]
    assert world.finish(short[0]) == [short[4]]
    assert world.finish(long, *short[1:5]) == [second, short[5]]
