"""Pipelines through a router and workers, over real gRPC."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from volery.client import AsyncClient, Client, VoleryError
from volery.protos import volery_pb2 as pb
from volery.protos.volery_pb2_grpc import VoleryStub
from volery.workers.host import Memory
from volery.workers.serving import pipeline_loader

from support.oracle import assert_greedy
from support.pipelines import WORDS, assert_same, eager, everything, request
from support.processes import volery
from support.servers import LocalCluster, eventually

Code = grpc.StatusCode


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("everything"))


@pytest.fixture(scope="module")
def oracle(file, tiny):
    return eager(file, tiny[1])


@pytest.fixture(scope="module")
def cluster(file, tiny):
    with LocalCluster(tiny[1], workers=2, pipelines=[file], compile="wait") as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def versions(client):
    return [w.pipelines[0].catalogues[0].version for w in client.status().workers]


def test_concurrent_requests_each_get_their_own_outputs(client, oracle, tiny):
    requests = [request("q" * i, ["a", [1, 2], "b" * i][: i % 4]) for i in range(24)]
    with ThreadPoolExecutor(12) as threads:
        text = threads.submit(
            client.generate, [1, 2], temperature=0, max_tokens=200, ignore_eos=True
        )
        results = list(threads.map(lambda inputs: client.run("everything", **inputs), requests))
    assert_same(results, [oracle.run(**inputs) for inputs in requests])
    assert_greedy(tiny[0], [1, 2], text.result().token_ids, allowed=300)
    assert list(results[0].timings) == list(oracle.spec.nodes)
    assert results[0].catalogues == {"words": versions(client)[0]}
    assert {w.pipelines[0].form for w in client.status().workers} == {"compiled"}


def test_a_burst_of_one_request_uses_both_workers(client, cluster):
    with ThreadPoolExecutor(64) as threads, cluster.holding_rounds():
        calls = [threads.submit(client.run, "everything", **request()) for _ in range(64)]
        eventually(lambda: sum(w.queued for w in client.status().workers) == 64)
    workers = [call.result().worker for call in calls]
    assert min(workers.count("w0"), workers.count("w1")) >= 12


def test_the_async_client(cluster, oracle, file):
    async def call():
        async with AsyncClient(cluster.address) as client:
            same = await client.replace_catalogue("everything", file.parent / "words.txt")
            return same, await client.run("everything", **request())

    same, result = asyncio.run(call())
    assert_same(result, oracle.run(**request()))
    assert (same.items, result.catalogues) == (len(WORDS), {"words": same.version})


@pytest.mark.parametrize(
    ("name", "change", "code", "message"),
    [
        ("everythin", {}, Code.NOT_FOUND, "did you mean everything"),
        ("everything", {"documents": ["a"] * 7}, Code.INVALID_ARGUMENT, "the bound is 6"),
        ("everything", {"query": "q" * 100}, Code.INVALID_ARGUMENT, "query: .* the bound is 100"),
        ("everything", {"query": [320]}, Code.INVALID_ARGUMENT, "query: token id 320"),
        ("everything", {"query": [2**70]}, Code.INVALID_ARGUMENT, "query: cannot be"),
        ("everything", {"query": {"a": 1}}, Code.INVALID_ARGUMENT, "query: cannot be"),
        ("everything", {"exclude": [[1]]}, Code.INVALID_ARGUMENT, "exclude: must name"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_works(client, name, change, code, message):
    with pytest.raises(VoleryError, match=message) as caught:
        client.run(name, **request() | change)
    assert caught.value.code() == code
    assert len(client.run("everything", **request())["scores"]) == 2


def test_abandoned_requests_leave_nothing_behind(cluster, client):
    def abandon(_):
        try:
            client.run("everything", timeout=0.004, **request("q" * 90, ["d" * 60] * 6))
        except VoleryError as error:
            return error.code()

    with ThreadPoolExecutor(16) as threads:
        assert Code.DEADLINE_EXCEEDED in set(threads.map(abandon, range(100)))
    eventually(lambda: not any(link.view.num_in_flight for link in cluster.fleet.links))
    eventually(lambda: not any(w.pipeline_requests for w in client.status().workers))
    eventually(lambda: not any(worker.connections.open_calls for worker in cluster.workers))


def test_the_commands(cluster, oracle, tmp_path):
    (tmp_path / "inputs.json").write_text('{"exclude": ["owl"], "query": "overruled"}')
    flags = "--address", cluster.address, "--inputs", tmp_path / "inputs.json"
    result = volery("run", "everything", "query=a=b", "documents=é", "priors=0", *flags, "--json")
    reply = json.loads(result.stdout)
    assert_same(reply["outputs"], oracle.run(**request("a=b", ["é"], exclude=["owl"])))
    assert set(reply) == {"outputs", "timings", "catalogues", "tokens", "worker", "charge"}
    plain = volery("run", "everything", "documents=é", "priors=0", *flags)
    assert 'best: ["é"]\n' in plain.stdout
    assert " ms, " in plain.stderr
    for words, message in (
        (["run", "everything", "priors=x"], "priors must be a number"),
        (["run", "everything", "query"], "INPUT=VALUE"),
        (["catalogue", "everything", tmp_path / "absent.txt"], "cannot read"),
    ):
        refused = volery(*words, "--address", cluster.address)
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert message in refused.stderr


def test_a_catalogue_is_replaced_whole_while_requests_run(file, tiny, tmp_path):
    (tmp_path / "fish.csv").write_text(
        "id;item\r\n1;cod\r\n2;ling\r\n3;eel\r\n4;cod\r\n" + " " * (9 << 20) + "\n5;eel"
    )
    (tmp_path / "bad.txt").write_text("cod\na name of more than nine tokens\n")
    with LocalCluster(tiny[1], 2, [file]) as cluster, Client(cluster.address) as client:
        (old,), seen, done = set(versions(client)), [], threading.Event()

        def keep_asking():
            while not done.is_set():
                seen.append(client.run("everything", **request()))

        with ThreadPoolExecutor(3) as threads:
            askers = [threads.submit(keep_asking) for _ in range(3)]
            try:
                with pytest.raises(
                    VoleryError, match=r"INVALID_ARGUMENT: content: bad\.txt, line 2"
                ):
                    client.replace_catalogue("everything", tmp_path / "bad.txt")
                with pytest.raises(VoleryError, match="NOT_FOUND: catalogue: everything has words"):
                    client.replace_catalogue("everything", tmp_path / "fish.csv", catalogue="fish")
                assert versions(client) == [old] * 2
                new = client.replace_catalogue("everything", tmp_path / "fish.csv")
                assert (versions(client), new.items) == ([new.version] * 2, 3)
                eventually(lambda: seen and seen[-1].catalogues["words"] == new.version)
            finally:
                done.set()
        assert [asker.exception() for asker in askers] == [None] * 3
        allowed = {old: set(WORDS), new.version: {"cod", "ling", "eel"}}
        assert all(set(x["items"]) <= allowed[x.catalogues["words"]] for x in seen)

        # The replacement outlives the router, and then every worker that had it.
        cluster.restart_router()
        for worker in cluster.workers:
            cluster.run(worker.stop())
        cluster.add_worker()
        with Client(cluster.address) as later:
            assert sorted(later.run("everything", **request())["items"]) == ["cod", "eel", "ling"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (
            "a\n" * 10**6,
            r"needs at least \d+ MiB to index, and a worker has 200 MiB of free memory",
        ),
        ("cod\n" + "a" * 10**6, "line 2: the item is 1,000,000 characters"),
    ],
    ids=["many items", "a long item"],
)
def test_a_catalogue_cannot_take_a_workers_memory(client, tmp_path, monkeypatch, content, problem):
    monkeypatch.setattr(pipeline_loader, "usable_memory", lambda: Memory(1 << 30, 200 << 20))
    (tmp_path / "large.txt").write_text(content)
    with pytest.raises(VoleryError, match=problem):
        client.replace_catalogue("everything", tmp_path / "large.txt")


def test_half_of_an_upload_is_not_taken_for_a_catalogue(cluster):
    half = pb.ReplaceCatalogueRequest(
        pipeline="everything", file_name="a.txt", size=8, content=b"cod\n"
    )
    with grpc.insecure_channel(cluster.address) as channel, pytest.raises(grpc.RpcError) as caught:
        VoleryStub(channel).ReplaceCatalogue(iter([half]))
    assert caught.value.details() == "size: is 8, and 4 bytes came"


def test_a_pipelines_only_worker_has_no_pool_and_gets_no_generation(file, tiny):
    with (
        LocalCluster(tiny[1], 1, [file], pipelines_only=True) as cluster,
        Client(cluster.address) as client,
    ):
        assert len(client.run("everything", **request())["items"]) == 3
        assert (cluster.engines, client.status().workers[0].kv_blocks_total) == ([None], 0)
        with pytest.raises(VoleryError, match="the workers run pipelines only"):
            client.generate("hi")
        cluster.add_worker()
        assert {client.generate("hi", max_tokens=1).worker for _ in range(4)} == {"w1"}
