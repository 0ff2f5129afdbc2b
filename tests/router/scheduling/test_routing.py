"""Prefix routing as a client sees it: real gRPC, channel and engines."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from volery.client import AsyncClient, Client, VoleryError

from support.engines import ids
from support.servers import LocalCluster, eventually, idle

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    with LocalCluster(tiny[1], workers=2, kv_tokens=1024, max_step_tokens=32) as cluster:
        yield cluster


def burst(cluster, calls):
    """Each call gets a client, and they all run at once."""

    async def main():
        async with AsyncClient(cluster.address) as client:
            return await asyncio.gather(*(call(client) for call in calls))

    return cluster.run(main())


def assert_index_is_exact(cluster):
    with Client(cluster.address) as client:
        eventually(lambda: idle(client) and not any(engine.busy for engine in cluster.engines))
        eventually(
            lambda: all(w.kv_blocks_indexed == w.kv_blocks_cached for w in client.status().workers)
        )
    for link in cluster.fleet.links:
        cache = cluster.engines[int(link.id[1:])].scheduler.blocks._index
        assert set(link.view.cache.held) == set(cache) != set()
        assert (link.view.num_in_flight, link.view.open_tokens) == (0, 0)
        assert not link.view.cache.expected


def random_traffic(cluster, seed):
    draws = random.Random(seed)

    def call():
        prompt = ids(draws.randint(1, 200), draws.randrange(12)) + ids(5, draws.random())
        options = {"max_tokens": draws.randint(1, 30), "n": draws.choice([1, 1, 3]), "seed": 1}
        options |= {"timeout": draws.choice([None, None, draws.uniform(0.01, 0.5)])}
        options |= {"cache_salt": draws.choice(["", "", "x"])}

        async def run(client):
            with contextlib.suppress(VoleryError if options["timeout"] else ()):
                await client.generate(prompt, **options)

        return run

    burst(cluster, [call() for _ in range(80)])


def test_the_index_equals_the_caches_after_traffic_cancellations_a_gap_and_reconnects(cluster):
    random_traffic(cluster, 0)
    assert_index_is_exact(cluster)

    cluster.restart_router()
    assert_index_is_exact(cluster)

    first, second = cluster.fleet.links
    apply, skipped = first.view.cache.apply, []
    first.view.cache.apply = lambda changes: apply(changes) if skipped else not skipped.append(1)
    random_traffic(cluster, 1)
    assert skipped
    assert_index_is_exact(cluster)

    cluster._loop.call_soon_threadsafe(second.close)
    eventually(lambda: second not in cluster.fleet.links and len(cluster.fleet.links) == 2)
    random_traffic(cluster, 2)
    assert_index_is_exact(cluster)


@pytest.fixture
def fresh(tiny):
    """No step is large enough for the workers' speeds to be measured, so they count as equal."""
    with LocalCluster(tiny[1], workers=2, max_step_tokens=2048) as cluster:
        yield cluster


def test_a_conversation_stays_with_its_cache_answers_included(fresh):
    with Client(fresh.address) as client:
        histories = [ids(40, 100 + i) for i in range(4)]
        homes = []
        for turn in range(3):
            for i in random.Random(turn).sample(range(4), 4):
                reply = client.generate(histories[i], max_tokens=9, **GREEDY)
                assert reply.cached_tokens == (len(histories[i]) - 4 if turn else 0)
                histories[i] += reply.token_ids + ids(3)
                homes.append((i, reply.worker))
    assert sorted(Counter(worker for _, worker in set(homes)).values()) == [2, 2]


def test_a_cold_burst_computes_each_prefix_once(fresh):
    prompts = [[*ids(300, 200 + group), own] for own in range(8) for group in range(2)]
    replies = burst(fresh, [lambda c, p=p: c.generate(p, max_tokens=2) for p in prompts])
    assert sorted(reply.cached_tokens for reply in replies) == [0] * 2 + [300] * 14
    assert len({reply.worker for reply in replies}) == 2


def test_a_salt_keeps_blocks_apart_in_the_index_and_the_worker(fresh):
    with Client(fresh.address) as client:
        salts = ["a", "a", "b", None, "b", "a\0"]
        replies = [client.generate(ids(81, 300), max_tokens=1, cache_salt=x) for x in salts]
        with pytest.raises(VoleryError, match=r"INVALID_ARGUMENT: cache_salt: .* 1024"):
            client.generate([1], cache_salt="x" * 1025)
    assert [reply.cached_tokens for reply in replies] == [0, 80, 0, 0, 80, 0]
    assert len({reply.worker for reply in replies}) == 2  # the index showed no hit either


async def _streamed(stream):
    return [piece async for piece in stream][-1]


CHAT = [{"role": "user", "content": "one prefix " * 3}]
ENDPOINTS = {
    "generate": lambda c: c.generate(ids(40), max_tokens=50, **GREEDY),
    "stream": lambda c: _streamed(c.stream(ids(40), max_tokens=50, **GREEDY)),
    "chat": lambda c: c.chat(CHAT, max_tokens=50, **GREEDY),
    "stream_chat": lambda c: _streamed(c.stream_chat(CHAT, max_tokens=50, **GREEDY)),
}


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_a_hot_prefix_uses_both_workers_on_each_endpoint(cluster, endpoint):
    counts = Counter(reply.worker for reply in burst(cluster, [ENDPOINTS[endpoint]] * 64))
    assert min(counts["w0"], counts["w1"]) >= 12
    assert_index_is_exact(cluster)
