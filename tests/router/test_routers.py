"""Two routers on one ledger and the same workers, and streams that go from one to the other."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from volery.client import AsyncClient, Client, VoleryError
from volery.client.connection import open_channel
from volery.client.requests import metadata
from volery.protos import admin_pb2
from volery.protos import volery_pb2 as pb
from volery.protos.admin_pb2_grpc import AdminStub
from volery.protos.volery_pb2_grpc import VoleryStub

from support.engines import ids
from support.ledgers import audit
from support.models import EOS
from support.servers import ADMIN_KEY, LocalCluster, eventually, idle, paused

GREEDY = {"temperature": 0, "ignore_eos": True}
CREDIT = 1_000_000
SHOP = """
name: shop
inputs: {query: {type: vector, default: [1, 0]}}
catalogues: {goods: {file: goods.csv, item: sku, fields: {vector: vector}}}
nodes: {found: {kind: nearest, catalogue: goods, vector: query, field: vector, k: 99}}
outputs: {items: found.items}
"""


@pytest.fixture
def cluster(tiny, tmp_path):
    with LocalCluster(tiny[1], ledger=str(tmp_path / "ledger.db"), max_step_tokens=8) as cluster:
        yield cluster


def both(cluster, key=None):
    if not cluster.routers:
        cluster.add_router()
    addresses = cluster.address, f"127.0.0.1:{cluster.routers[0].grpc_port}"
    return [Client(address, key, retry_s=0) for address in addresses]


def tenant(cluster, name="x", balance=100, **terms):
    request = admin_pb2.AddTenantRequest(name=name, balance=balance * CREDIT, terms=terms)
    with open_channel(cluster.address) as channel:
        return AdminStub(channel).AddTenant(request, metadata=metadata(ADMIN_KEY)).new_key


def refusal(call):
    with pytest.raises(VoleryError) as caught:
        call()
    return str(caught.value)


def test_a_prefix_is_found_whichever_router_placed_it(cluster):
    cluster.add_worker(max_step_tokens=8)
    first, second = both(cluster)
    views = cluster.routers[0].models.find().dispatcher.workers
    placed = [first.generate(ids(41, seed), max_tokens=1) for seed in range(4)]
    eventually(lambda: sum(len(view.cache.held) for view in views) == 40)
    for seed in (1, 0, 3, 2):
        reply = second.generate(ids(41, seed), max_tokens=1)
        assert (reply.worker, reply.cached_tokens) == (placed[seed].worker, 40)


def test_each_sees_the_others_load_until_that_router_is_gone(cluster):
    cluster.add_worker(max_step_tokens=8)
    first, second = both(cluster)
    with ThreadPoolExecutor(1) as threads, paused(cluster):
        call = threads.submit(second.generate, ids(200), max_tokens=200)
        (busy,) = eventually(lambda: [x for x in cluster.fleet.dispatcher.workers if x.open_tokens])
        assert busy.open_tokens == 400
        eventually(lambda: first.status().open_requests == 1)
        assert sorted(x.open_requests for x in first.status().routers) == [0, 1]
        cluster.stop_router(cluster.routers[0])
        assert call.exception().code() == grpc.StatusCode.UNAVAILABLE
        eventually(lambda: not busy.open_tokens and len(first.status().routers) == 1)


def test_a_high_bid_passes_the_other_routers_low_ones_at_the_worker(tiny):
    with LocalCluster(tiny[1], max_running=1) as cluster, ThreadPoolExecutor(4) as threads:
        first, second = both(cluster)
        with paused(cluster) as given:
            for number, (client, bid) in enumerate([(first, 1)] * 3 + [(second, 9)], 1):
                threads.submit(client.generate, [bid], max_tokens=1, bid=bid, logit_bias={bid: 100})
                eventually(lambda: cluster.engines[0].usage().waiting == number)  # noqa: B023
        eventually(lambda: len(given) == 4)
    assert [x.token_ids for x in given] == [[9], [1], [1], [1]]


def test_a_tenant_is_known_to_both_at_once_and_its_open_requests_count_at_both(cluster):
    cluster.add_router()
    first, second = both(cluster, tenant(cluster, max_running=2))
    assert second.generate([1], max_tokens=1).token_ids
    account = cluster.service.bank.account("x")
    with ThreadPoolExecutor(3) as threads, paused(cluster):
        calls = [threads.submit(second.generate, [1], max_tokens=1) for _ in range(2)]
        eventually(lambda: account.elsewhere.running == 2)
        assert "max_running" in refusal(lambda: first.generate([1], max_tokens=1))
        cluster.stop_router(cluster.routers[0])
        eventually(lambda: not account.elsewhere.running)
        calls.append(threads.submit(first.generate, [1], max_tokens=1))
    assert [bool(x.exception()) for x in calls] == [True, True, False]


def test_a_tenants_rate_is_of_the_whole_cluster(cluster):
    first, second = both(cluster, tenant(cluster, tokens_per_minute=20))
    second.generate(ids(100), max_tokens=1)
    eventually(lambda: cluster.service.bank.account("x")._tokens.level > 50)
    assert "tokens_per_minute" in refusal(lambda: first.generate([1], max_tokens=1))


def test_a_bid_is_cut_by_those_that_are_open_at_the_other_router(cluster):
    first, second = both(cluster, tenant(cluster, balance=10))
    with ThreadPoolExecutor(1) as threads, cluster.holding_rounds():
        threads.submit(first.generate, [1], max_tokens=1, bid=7)
        eventually(lambda: cluster.routers[0].bank.account("x").elsewhere.reserved)
        assert second.generate([1], max_tokens=1, bid=7).charge.bid == 3


def test_what_is_deployed_or_changed_through_one_is_served_by_the_other(cluster, tmp_path):
    (tmp_path / "shop.yaml").write_text(SHOP)
    (tmp_path / "goods.csv").write_text('sku,vector\n0,"[1, 0]"\n')
    clients = both(cluster, ADMIN_KEY)
    clients[0].deploy(tmp_path / "shop.yaml")
    for number in range(1, 9):
        assert len(clients[number % 2].run("shop")["items"]) == number
        clients[number % 2].upsert_items("shop", {"sku": str(number), "vector": [1, number]})
    clients[1].undeploy("shop")
    assert "NOT_FOUND" in refusal(lambda: clients[0].run("shop"))


def joined(pieces, n):
    own = [[x for x in pieces if x.index == index] for index in range(n)]
    return [
        ("".join(x.text for x in xs), [t for x in xs for t in x.token_ids], xs[-1].finish_reason)
        for xs in own
    ]


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        GREEDY | {"repetition_penalty": 1.3, "prompt_logprobs": 0},
        {"seed": 3, "n": 4, "stop_token_ids": range(0, 256, 6), "stop": ["never"]},
        {"seed": 1, "regex": "(é|ü|鳥){30}"},
    ],
)
def test_a_stream_goes_on_through_another_router(cluster, options, blocking):
    options, n, pieces = options | {"max_tokens": 40}, options.get("n", 1), []
    with Client(cluster.address) as client:
        whole = client.generate(ids(9), **options)

    async def read():
        async with AsyncClient(cluster.address) as client:
            async for piece in client.stream(ids(9), **options):
                pieces.append(piece)

    def read_blocking():
        for piece in Client(cluster.address).stream(ids(9), **options):
            pieces.append(piece)

    some = sum(len(x.token_ids) for x in whole.choices) - 5 if n > 1 else 7
    with ThreadPoolExecutor(1) as threads, paused(cluster, after=some) as given:
        reading = threads.submit(read_blocking if blocking else lambda: cluster.run(read()))
        eventually(lambda: sum(len(x.token_ids) for x in pieces) == len(given) >= some)
        assert n == 1 or any(x.finish_reason for x in pieces)
        cluster.restart_router()
    reading.result()
    assert joined(pieces, n) == [(x.text, x.token_ids, x.finish_reason) for x in whole.choices]
    assert [bool(x.charge) for x in pieces] == [False] * (len(pieces) - 1) + [True]
    assert sum(bool(x.prompt_logprobs) for x in pieces) == ("prompt_logprobs" in options)
    assert len({(x.request_id, x.prompt_tokens) for x in pieces}) == 1


def test_a_stream_that_has_begun_waits_for_its_tenants_cap(cluster):
    key = tenant(cluster, tokens_per_minute=60)
    second = cluster.add_router(grpc_port=cluster.api_options.grpc_port)
    with ThreadPoolExecutor(1) as threads, paused(cluster, after=3):
        client = Client(cluster.address, key)
        stream, entered = client.stream(ids(62), max_tokens=9, **GREEDY), client.status().router
        pieces = [next(stream)]
        (survivor,) = [x for x in (cluster.service, second) if x.peers.endpoint.id != entered]
        eventually(lambda: survivor.bank.account("x")._tokens.level)
        cluster.routers, cluster.service = (
            [x for x in (cluster.service, second) if x is not survivor],
            survivor,
        )
        cluster.stop_router(cluster.routers[0])
        rest = threads.submit(list, stream)
    assert sum(len(x.token_ids) for x in pieces + rest.result()) == 9


def test_a_resumed_stream_also_outlives_its_worker(cluster):
    client = Client(cluster.address)
    whole = client.generate(ids(9), max_tokens=30, **GREEDY).token_ids
    request = pb.GenerateRequest(token_ids={"ids": ids(9)}, params=GREEDY | {"max_tokens": 30})
    request.resumed.add(token_ids=whole[:10])
    with open_channel(cluster.address) as channel, paused(cluster, after=5):
        replies = [next(call := VoleryStub(channel).GenerateStream(request))]
        cluster.add_worker()
        cluster.kill(0)
        replies += call
    assert [t for x in replies for t in x.choices[0].token_ids] == whole[10:]


def test_a_retry_is_told_what_its_first_attempt_paid_and_pays_no_more(cluster, tmp_path):
    key, rival = tenant(cluster), Client(cluster.address, tenant(cluster, "y"))
    asked = {"max_tokens": 9, "bid": 5, "idempotency_key": "once", "request_id": "r", **GREEDY}
    calls = [lambda: Client(cluster.address, key).generate(ids(16), **asked)]
    calls.append(lambda: rival.generate(ids(16, 1), max_tokens=1, bid=3))
    first = cluster.as_one_round(calls)[0].result()
    request = pb.GenerateRequest(token_ids={"ids": ids(16)}, params=GREEDY | {"max_tokens": 9})
    request.MergeFrom(pb.GenerateRequest(bid=5, idempotency_key="once", retry=True))
    request.resumed.add(token_ids=first.token_ids[:8])
    with open_channel(f"127.0.0.1:{cluster.add_router().grpc_port}") as channel:
        again, *later = [
            VoleryStub(channel).Generate(request, metadata=metadata(key)) for _ in range(5)
        ]
    assert [x.charge.payment for x in later] == [3, 3, 3, 0]  # the last has its own round's
    assert list(again.choices[0].token_ids) == first.token_ids[8:]
    assert again.charge.payment == first.charge.payment == 3
    assert audit(tmp_path / "ledger.db")[1] == {"r": 3 * CREDIT}


def test_what_cannot_be_resumed_is_refused_by_its_cause(cluster):
    cases = [
        ({}, [{"token_ids": [1]}] * 2, "must list all 1 choice"),
        ({}, [{"ended": True}], "not all ended"),
        ({}, [{"token_ids": [-1]}], "outside the vocabulary"),
        ({}, [{"token_ids": [EOS, 1]}], "has ended within its tokens"),
        ({}, [{"token_ids": [1] * 600}], "leaves no room"),
        ({}, [{"token_ids": [1] * 300_000}], "over 262,144 tokens"),
        ({"max_tokens": 2}, [{"token_ids": [1, 2]}], "leaves no room"),
        ({"regex": "a+b"}, [{"token_ids": b"axa"}], "does not obey the grammar"),
    ]
    with open_channel(cluster.address) as channel:
        for params, resumed, cause in cases:
            listed = [x | {"token_ids": list(x.get("token_ids", ()))} for x in resumed]
            with pytest.raises(grpc.RpcError) as caught:
                VoleryStub(channel).Generate(
                    pb.GenerateRequest(text="a", params=params, resumed=listed)
                )
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert cause in caught.value.details()
    eventually(lambda: idle(Client(cluster.address)))
