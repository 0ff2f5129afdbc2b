"""A caller who fills the batch and the queue does not shut the others out."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from volery.client import Client
from volery.cluster.cli import main
from volery.protos.wire.frames import Load

from support.dispatchers import Dispatching
from support.models import save, scripted_model
from support.servers import ADMIN_KEY, LocalCluster, eventually, idle


def test_a_round_is_counted_in_sequences_and_owners_take_turns():
    workers = Dispatching(1, round_size=8)
    first = workers.block()
    wide = [workers.submit(tenant="a", choices=4) for _ in range(4)]
    narrow = workers.submit(tenant="b")
    assert set(workers.finish(first)[:3]) == {*wide[:2], narrow}
    assert narrow.round.size == 3


def test_an_extra_round_passes_a_queue_that_one_owner_holds_still():
    workers = Dispatching(1)
    many = [workers.submit(tenant="a", choices=128) for _ in range(3)]
    other = workers.submit(tenant="b")
    assert workers.sent == many[:1]
    workers.dispatcher.report(workers.all[0], Load(running=64, waiting=64, contested_share=64))
    assert workers.sent == [many[0], other]


def add_tenant(cluster, name, capsys):
    main(["tenants", "add", name, "--json", "--address", cluster.address])
    return capsys.readouterr().out.split('"api_key": "')[1].split('"')[0]


@pytest.mark.parametrize("tenants", [True, False])
def test_one_token_is_served_beside_hundreds_of_endless_sequences(
    tmp_path, tenants, capsys, monkeypatch
):
    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    folder = save(scripted_model([0, 1, 2, 0]), tmp_path)
    settings = {"max_running": 32, "max_context": 30_000, "kv_tokens": 1 << 20}
    with LocalCluster(folder, **settings) as cluster:
        a, b = (add_tenant(cluster, x, capsys) if tenants else None for x in "ab")
        with Client(cluster.address, a) as hog, Client(cluster.address, b) as other:
            endless = {"n": 128, "max_tokens": 20_000, "temperature": 0}
            streams = [hog.stream([0], **endless) for _ in range(3)]
            with ThreadPoolExecutor(3) as threads:
                for stream in streams:
                    threads.submit(next, stream)
                try:
                    eventually(lambda: other.status().open_requests == 3)
                    reply = other.generate([1], max_tokens=1, temperature=0, timeout=60)
                    assert (reply.token_ids, other.status().open_requests) == ([2], 3)
                finally:
                    hog.close()
            eventually(lambda: idle(other))


def test_sequences_that_gave_way_end_with_the_same_tokens(tiny):
    settings = {"max_running": 4, "share_wait_s": 0, "kv_tokens": 8192}
    wide = {"n": 8, "max_tokens": 300, "seed": 3, "ignore_eos": True}
    with LocalCluster(tiny[1], **settings) as cluster, Client(cluster.address) as client:
        calm = [choice.token_ids for choice in client.generate([5], **wide).choices]
        scheduler = cluster.engines[0].scheduler
        with ThreadPoolExecutor(1) as threads:
            disturbed = threads.submit(client.generate, [5], **wide)
            while not disturbed.done():
                client.generate([6], max_tokens=2)
        assert scheduler.num_preemptions
        assert [choice.token_ids for choice in disturbed.result().choices] == calm
