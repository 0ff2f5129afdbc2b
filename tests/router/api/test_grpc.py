"""The service as a client sees it: real gRPC, router, channel and engines, without Ray."""

import asyncio
import json
import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from volery.client import AsyncClient, Client, VoleryError
from volery.router.limits.sizes import MAX_REQUEST_BYTES

from support.engines import TOKENS, ids
from support.models import EN, EOS, GO, OK, VOCAB, save, scripted_model
from support.oracle import assert_greedy, logits_of
from support.servers import LocalCluster, eventually, idle

CONTEXT = 30_000
LOOPS = [[first, first + 1, first + 2, first] for first in range(0, 24, 3)]  # these never end
ENDLESS = {"temperature": 0, "max_tokens": CONTEXT - 10}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = scripted_model(
        *LOOPS, [*b">", *"né🦉好".encode(), EOS], [*b"#", OK, 0xFF, GO, EN, *b"D!x"], [*b"t", *b"."]
    )
    return save(model, tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def cluster(folder):
    with LocalCluster(folder, workers=2, max_context=CONTEXT, kv_tokens=4 * CONTEXT) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client
        eventually(lambda: idle(client))
        assert [link.view.num_in_flight for link in cluster.fleet.links] == [0, 0]


def refusal(call):
    with pytest.raises(VoleryError) as caught:
        call()
    return caught.value.code(), caught.value.details()


def test_tokens_and_logprobs_cross_the_cluster_unchanged(tiny):
    model, folder = tiny
    with LocalCluster(folder) as cluster, Client(cluster.address) as client:
        options = {"temperature": 0, "max_tokens": 12, "logprobs": 2, "ignore_eos": True}
        cold, warm = (client.generate(ids(14), **options) for _ in range(2))
        scored = [client.generate(ids(14), prompt_logprobs=1, **options) for _ in range(2)]
        pieces = list(client.stream(ids(14), prompt_logprobs=1, **options))
    assert_greedy(model, ids(14), cold.token_ids, TOKENS)
    assert (cold.cached_tokens, warm.cached_tokens, cold.prompt_tokens) == (0, 12, 14)
    assert (cold.finish_reason, cold.worker, cold.model) == ("length", "w0", "tiny")
    table = logits_of(model, ids(14) + cold.token_ids).log_softmax(-1)
    first, *entries = scored[0].prompt_logprobs + scored[0].logprobs
    assert first.logprob is None
    expected = [row[entry.token_id].item() for row, entry in zip(table[:-1], entries, strict=True)]
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=2e-4)
    assert scored[1].prompt_logprobs == scored[0].prompt_logprobs
    assert [x for piece in pieces for x in piece.prompt_logprobs] == scored[0].prompt_logprobs
    assert [x for piece in pieces for x in piece.logprobs] == scored[0].logprobs


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        (">", {}, "né🦉好", "stop"),
        (">", {"max_tokens": 5}, "né\ufffd", "length"),
        ([*b"tea ", *"🦉".encode()[:2]], {}, "🦉好", "stop"),
        ("#", {"stop": "END!"}, "ok\ufffdgo ", "stop"),
        ("#", {"stop": ["END!"], "max_tokens": 5}, "ok\ufffdgo END", "length"),
        ("#", {"stop_token_ids": [GO]}, "ok\ufffd", "stop"),
    ],
)
def test_a_stream_joins_to_the_unary_reply(client, prompt, options, text, reason):
    whole = client.generate(prompt, temperature=0, **options)
    pieces = list(client.stream(prompt, temperature=0, **options))
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert "".join(piece.text for piece in pieces) == text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [reason]


def test_chat_has_one_bos_and_streams(client):
    messages = [{"role": "user", "content": "hi"}]
    reply = client.chat(messages, temperature=0, max_tokens=1, prompt_logprobs=0)
    assert (
        "".join(x.text for x in reply.prompt_logprobs)
        == "<|bos|><|turn|>user\nhi<|eos|><|turn|>assistant"
    )
    assert [x.text for x in client.stream_chat(messages, temperature=0, max_tokens=1)] == ["."]


def test_every_choice_ends_once_even_if_the_first_ends_first(client):
    options = {"n": 3, "seed": 5, "max_tokens": 60, "temperature": 100, "ignore_eos": True}
    free = [choice.token_ids for choice in client.generate([200], **options).choices]
    assert len(set(map(tuple, free))) == 3
    stop = next(token for token in free[0] if token not in free[1] + free[2])

    pieces = list(client.stream([200], stop_token_ids=[stop], **options))

    ends = [(piece.index, piece.finish_reason) for piece in pieces if piece.finish_reason]
    assert ends == [(0, "stop"), (1, "length"), (2, "length")]
    tokens = [
        [t for piece in pieces if piece.index == i for t in piece.token_ids] for i in range(3)
    ]
    assert tokens == [free[0][: free[0].index(stop) + 1], free[1], free[2]]


def test_each_stream_gets_its_own_tokens_though_one_is_not_read(client):
    streams = [client.stream(loop[:1], temperature=0, max_tokens=900) for loop in LOOPS]
    started = [next(stream) for stream in streams]
    assert {piece.worker for piece in started} == {"w0", "w1"}
    for loop, first, stream in reversed(list(zip(LOOPS, started, streams, strict=True))):
        assert [t for piece in (first, *stream) for t in piece.token_ids] == loop[1:] * 300


BAD = [
    ("", {}, "prompt: is empty"),
    ([], {}, "prompt: is empty"),
    ([[]], {}, "prompt"),
    (["a", ""], {}, "prompt"),
    ("\ud83e", {}, "prompt"),
    ([1] * (CONTEXT + 5), {}, f"prompt: {CONTEXT + 5} tokens .* {CONTEXT}"),
    ("x" * (CONTEXT + 5), {}, f"prompt: {CONTEXT + 6} tokens .* {CONTEXT}"),
    ("x" * (5 << 20), {}, f"prompt: {5 << 20} characters .* {CONTEXT}"),
    ([1], {"max_tokens": CONTEXT}, f"max_tokens: .* {CONTEXT}"),
    *[([1, id], {}, f"prompt: token id {id} .* 0 to 319") for id in (VOCAB, -1)],
    *[([1], {"stop_token_ids": [id]}, f"stop_token_ids: token id {id}") for id in (VOCAB, -1)],
    *[([1], {"logit_bias": {id: 1}}, f"logit_bias: token id {id}") for id in (VOCAB, -1)],
    *[([1], {"logit_bias": {1: x}}, "logit_bias: .* -100 to 100") for x in (math.nan, 101)],
    *[
        ("a", {name: value}, f"{name}: must be a number from")
        for name in (
            "temperature",
            "top_p",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
        )
        for value in (math.nan, math.inf, -3)
    ],
    *[
        ("a", {name: -2}, f"{name}: must be an integer")
        for name in ("top_k", "logprobs", "prompt_logprobs")
    ],
    ("a", {"max_tokens": 0}, "max_tokens: .* from 1"),
    ("a", {"n": 0}, "n: .* 1 to 128"),
    ("a", {"n": 129}, "n: .* 1 to 128"),
    ("a", {"logprobs": 21}, "logprobs: .* 0 to 20"),
    ("a", {"seed": 2**64}, "seed"),
    ("a", {"stop": [""]}, "stop: .* 1 to 1024"),
    ("a", {"stop": ["x"] * 65}, "stop: .* 64"),
    ("a", {"request_id": "x" * 100_000}, "request_id: .* 256"),
]


def test_bad_input_names_the_field_and_reaches_no_worker(client, cluster, monkeypatch):
    bystander = client.stream([0], temperature=0, max_tokens=3000)
    tokens = list(next(bystander).token_ids)
    arrivals = []
    for engine in cluster.engines:
        monkeypatch.setattr(engine, "add", arrivals.append)
    for prompt, options, message in BAD:
        for call in (client.generate, lambda *a, **k: next(client.stream(*a, **k))):
            with pytest.raises(VoleryError, match=f"^INVALID_ARGUMENT: {message}"):
                call(prompt, **options)
    assert tokens + [t for piece in bystander for t in piece.token_ids] == [1, 2, 0] * 1000
    assert arrivals == []


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages: there are none"),
        ([{"role": "<|turn|>", "content": "x"}], r"messages\[0\].role"),
        ([{"role": "tool", "content": "x"}], "messages: .* no tools here"),
        ([{"role": "user", "text": "x"}], "messages: .*text"),
    ],
)
def test_bad_chat_is_refused(client, messages, message):
    with pytest.raises(VoleryError, match=f"^INVALID_ARGUMENT: {message}"):
        client.chat(messages)


def test_other_refusals_keep_their_status_and_stay_short(client):
    code, details = refusal(lambda: next(client.stream("a", model="好" * 100_000)))
    assert (code, len(details) <= 500) == (StatusCode.NOT_FOUND, True)
    assert (
        refusal(lambda: client.generate("x" * MAX_REQUEST_BYTES))[0]
        == StatusCode.RESOURCE_EXHAUSTED
    )
    with pytest.raises(TypeError, match="max_token"):
        client.generate("a", max_token=3)


def test_requests_with_one_label_are_independent(client):
    doomed = client.stream([0], request_id="twin", **ENDLESS)
    survivor = client.stream([3], request_id="twin", temperature=0, max_tokens=600)
    assert next(doomed).request_id == "twin"
    first = next(survivor)
    doomed.close()
    assert [t for piece in (first, *survivor) for t in piece.token_ids] == [4, 5, 3] * 200


def stops_early(cluster, client):
    """An endless request that ran to its end would leave thousands of blocks cached."""
    eventually(lambda: idle(client) and not any(engine.busy for engine in cluster.engines))
    return sum(worker.kv_blocks_cached for worker in client.status().workers) < CONTEXT // 4 - 100


def test_hanging_up_or_a_deadline_frees_the_worker(folder):
    with (
        LocalCluster(folder, max_context=CONTEXT, kv_tokens=CONTEXT) as cluster,
        Client(cluster.address) as client,
    ):
        stream = client.stream([0], **ENDLESS)
        next(stream)
        (worker,) = eventually(lambda: [w for w in client.status().workers if w.running])
        assert (worker.running, worker.kv_blocks_in_use > 0) == (1, True)
        stream.close()
        assert stops_early(cluster, client)

        code, _ = refusal(lambda: client.generate([0], timeout=0.2, **ENDLESS))
        assert code == StatusCode.DEADLINE_EXCEEDED
        assert stops_early(cluster, client)


def test_a_burst_with_one_prefix_uses_both_workers(client):
    def ask(_):
        return client.generate([*ids(40), 0], temperature=0, max_tokens=50).worker

    with ThreadPoolExecutor(64) as threads:
        workers = list(threads.map(ask, range(64)))
    assert min(workers.count("w0"), workers.count("w1")) >= 16


def test_the_async_client_does_what_the_sync_one_does(cluster, client):
    async def main():
        async with AsyncClient(cluster.address) as aio:
            messages, once = (
                [{"role": "user", "content": "hi"}],
                {"temperature": 0, "max_tokens": 1},
            )
            assert (await aio.generate(">", temperature=0)).text == "né🦉好"
            assert "".join([x.text async for x in aio.stream(">", temperature=0)]) == "né🦉好"
            assert (await aio.chat(messages, **once)).text == "."
            assert [x.text async for x in aio.stream_chat(messages, **once)] == ["."]
            assert len((await aio.status()).workers) == 2
            with pytest.raises(VoleryError, match="INVALID_ARGUMENT: top_p"):
                await anext(aio.stream("a", top_p=2))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(aio.generate([0], **ENDLESS), 0.2)

    cluster.run(main())


def health(address):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service="volery.v1.Volery")
        return health_pb2_grpc.HealthStub(channel).Check(request).status


def test_health_and_requests_follow_the_workers(folder, monkeypatch):
    impatient = {"worker_wait_s": 0}
    with (
        LocalCluster(folder, 0, router=impatient) as cluster,
        Client(cluster.address, retry_s=0) as client,
    ):
        assert health(cluster.address) == health_pb2.HealthCheckResponse.NOT_SERVING
        assert refusal(lambda: client.generate("a")) == (
            StatusCode.UNAVAILABLE,
            "no worker is ready",
        )

        cluster.add_worker(kv_tokens=CONTEXT)
        assert health(cluster.address) == health_pb2.HealthCheckResponse.SERVING
        stream = client.stream([0], **ENDLESS)
        next(stream)
        monkeypatch.setattr(cluster.engines[0], "step", lambda: 1 / 0)
        assert refusal(lambda: list(stream)) == (StatusCode.UNAVAILABLE, "no worker is ready")
        assert not cluster.workers[0].healthy
        assert health(cluster.address) == health_pb2.HealthCheckResponse.NOT_SERVING


def test_a_long_request_goes_to_a_worker_whose_pool_fits_it(folder):
    with LocalCluster(folder, kv_tokens=16) as cluster, Client(cluster.address) as client:
        cluster.add_worker(kv_tokens=64)
        assert {client.generate(ids(30), max_tokens=1).worker for _ in range(4)} == {"w1"}
        assert refusal(lambda: client.generate(ids(64)))[1].endswith(
            "is 64 tokens (a worker's KV pool, kv_tokens)"
        )


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_needs_no_proto_file(cluster):
    def grpcurl(*args, data="{}"):
        command = ["grpcurl", "-plaintext", "-d", data, cluster.address, *args]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert {"volery.v1.Volery", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    request = json.dumps({"text": ">", "params": {"temperature": 0}})
    reply = json.loads(grpcurl("volery.v1.Volery/Generate", data=request))
    assert reply["choices"][0]["text"] == "né🦉好"
    assert "FINISH_REASON_STOP" in grpcurl("volery.v1.Volery/GenerateStream", data=request)
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
