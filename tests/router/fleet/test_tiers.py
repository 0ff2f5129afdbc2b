"""Prefixes that follow their requests from worker to worker, and drafts through the router."""

import threading

import pytest

from volery.client import Client

from support.engines import eager, ids
from support.servers import LocalCluster, eventually, idle

SEEDED = {"seed": 5, "temperature": 1, "max_tokens": 12, "ignore_eos": True}
TIERS = {"host_kv_tokens": 8192, "max_step_tokens": 2048}  # no step is large enough to be timed


def saved(cluster, number, blocks):
    view = next(x for x in cluster.fleet.dispatcher.workers if x.id == f"w{number}")
    return sum(len(x.held) for x in view.caches[1:]) >= blocks


def by_id(client):
    return {x.id: x for x in client.status().workers}


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3_5"])
def test_a_worker_fetches_what_another_has_and_not_across_salts(family, name):
    router, prompt = {"placement": "round-robin"}, ids(201)
    with (
        LocalCluster(family(name)[1], 2, router=router, **TIERS) as cluster,
        Client(cluster.address) as client,
    ):
        first = client.generate(prompt, **SEEDED)
        eventually(lambda: not cluster.engines[0].has_work and saved(cluster, 0, 52))
        second, salted = (client.generate(prompt, cache_salt=x, **SEEDED) for x in ("", "other"))
        assert (second.worker, second.cached_tokens, salted.cached_tokens) == ("w1", 200, 0)
        assert first.token_ids == second.token_ids == salted.token_ids
        assert by_id(client)["w1"].tokens_from_peers == 200


def test_a_conversation_returns_to_the_worker_whose_disk_has_it_after_a_restart(tiny, tmp_path):
    prompts = [ids(101, i) for i in range(4)]
    with (
        LocalCluster(tiny[1], 2, disk_kv=str(tmp_path)) as cluster,
        Client(cluster.address) as client,
    ):
        before = [client.generate(x, **SEEDED) for x in prompts]
    with (
        LocalCluster(tiny[1], 2, disk_kv=str(tmp_path)) as cluster,
        Client(cluster.address) as client,
    ):
        after = [client.generate(x, **SEEDED) for x in reversed(prompts)][::-1]
        assert [x.tokens_from_disk for x in client.status().workers] == [200, 200]
    assert [(x.worker, x.token_ids, 100) for x in before] == [
        (x.worker, x.token_ids, x.cached_tokens) for x in after
    ]


def test_a_worker_that_is_scaled_away_leaves_its_conversations_to_the_others(tiny):
    prompts = [ids(301, i) for i in range(3)]
    with LocalCluster(tiny[1], **TIERS) as cluster, Client(cluster.address) as client:
        before = [client.generate(x, **SEEDED) for x in prompts]
        cluster.add_worker(**TIERS), cluster.add_worker(**TIERS)
        cluster.run(cluster.workers[0].stop(drain_s=30))
        eventually(lambda: len(cluster.fleet.links) == 2)
        after = [client.generate(x, **SEEDED) for x in prompts]
    assert [(x.token_ids, x.cached_tokens) for x in after] == [(x.token_ids, 300) for x in before]
    assert {x.worker for x in after} == {"w1", "w2"}


def test_a_request_whose_worker_is_killed_in_mid_fetch_goes_on_with_the_same_tokens(tiny):
    prompt, reading, killed = ids(201), threading.Event(), threading.Event()
    with (
        LocalCluster(tiny[1], 3, router={"placement": "round-robin"}, **TIERS) as cluster,
        Client(cluster.address) as client,
    ):
        first = client.generate(prompt, **SEEDED)
        eventually(lambda: saved(cluster, 0, 52))
        server = cluster.workers[0]._kv_server
        read = server._read
        server._read = lambda key: (reading.set(), killed.wait(), read(key))[-1]
        killer = threading.Thread(target=lambda: (reading.wait(), cluster.kill(1), killed.set()))
        killer.start()
        moved = client.generate(prompt, **SEEDED)
        killer.join()
        assert (moved.token_ids, moved.cached_tokens) == (first.token_ids, 200)
        assert (moved.worker != "w1", client.status().moves) == (True, 1)
        eventually(lambda: idle(client) and not cluster.engines[1].usage().kv_blocks_in_use)


def test_drafted_tokens_reach_a_client_in_order_across_a_failover(tiny):
    asked = {"seed": 1, "temperature": 1, "max_tokens": 300, "ignore_eos": True, "n": 2}
    with LocalCluster(tiny[1]) as cluster, Client(cluster.address) as client:
        expected = client.generate(ids(9), **asked)
    with (
        LocalCluster(tiny[1], 2, speculate=str(tiny[1])) as cluster,
        Client(cluster.address) as client,
    ):
        for engine in cluster.engines:
            eager(engine, 0.4)
        tokens, victim = [[], []], None
        for piece in client.stream(ids(9), **asked):
            tokens[piece.index] += piece.token_ids
            if victim is None:
                cluster.kill(victim := int(piece.worker[1]))
        assert tokens == [x.token_ids for x in expected.choices]
        assert client.status().workers[0].accepted_draft_tokens > 50
