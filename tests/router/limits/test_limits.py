"""Bounds, deadlines, TLS, and seeded junk on every way in."""

import asyncio
import contextlib
import logging
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import msgpack
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.client import AsyncClient, Client, Tls, VoleryError
from volery.cluster.cli import main
from volery.protos import volery_pb2 as pb
from volery.protos.api.errors import Exhausted, SetupError
from volery.protos.api.request import Request
from volery.protos.volery_pb2_grpc import VoleryStub
from volery.protos.wire import frames
from volery.protos.wire.channel import Channel
from volery.protos.wire.frames import VERSION, Hello, Step, Welcome, Work
from volery.router import streams
from volery.router.api.http.generation import bodies
from volery.router.api.tls import ssl_context
from volery.router.limits.quotas import Quota
from volery.router.options import ApiOptions
from volery.router.prompts import PromptEncoder

from support.dispatchers import Dispatching
from support.engines import greedy
from support.junk import damaged, junk, messages
from support.pipelines import everything, request
from support.servers import LocalCluster, eventually, idle


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    file = everything(tmp_path_factory.mktemp("everything"))
    with LocalCluster(
        tiny[1], pipelines=[file], router={"max_queue": 2}, max_context=128
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address, retry_s=0) as client:
        yield client
        eventually(lambda: idle(client) and not client.status().open_requests)
        assert client.status().moves == 0


def test_a_queue_is_bounded_by_tokens_and_a_tenant_by_its_share():
    workers = Dispatching(1, max_queue=8, max_queue_tokens=1000)
    workers.block()
    many = [workers.submit(tenant="many", bid=bid) for bid in (5, 1, 5, 5, 5, 5)]
    large = [workers.submit(own=300, tenant="large", bid=9) for _ in range(2)]
    assert workers.refused == [many[1], many[5], large[1]]
    huge = workers.submit(own=900, tenant="huge", bid=7)
    assert set(workers.refused[3:]) == {many[0], *many[2:5], huge}


def test_the_routers_own_quotas():
    quota = Quota("things", 10, 0.5)
    with quota.holding("x", 4), quota.holding("y", 6):
        for tenant, message in (("z", "limit of 10 things"), ("", "limit of 10")):
            with pytest.raises(Exhausted, match=message), quota.holding(tenant, 1):
                pass
    with quota.holding("x", 4), pytest.raises(Exhausted, match="share"), quota.holding("x", 2):
        pass
    assert quota.total == 0


def test_a_full_queue_refuses_untokenised_with_a_hint_and_the_expired_never_run(
    cluster, client, monkeypatch
):
    seen = []
    monkeypatch.setattr(cluster.engines[0], "add", seen.append)
    with ThreadPoolExecutor(2) as threads, cluster.holding_rounds():
        calls = [threads.submit(client.generate, [1], timeout=2) for _ in range(2)]
        eventually(lambda: client.status().workers[0].queued == 2)
        monkeypatch.setattr(PromptEncoder, "text", seen.append)
        with pytest.raises(VoleryError, match="RESOURCE_EXHAUSTED: the queue is full") as caught:
            next(client.stream("text"))
        assert caught.value.retry_after_s == 1
        assert cluster.post("/v1/completions", {"prompt": "text", "stream": True})[0] == 429
        assert all("DEADLINE" in str(call.exception()) for call in calls)
        eventually(lambda: not client.status().workers[0].queued)
    assert seen == []


def test_others_are_served_while_a_long_prompt_is_tokenised(cluster, client, monkeypatch):
    text, busy, done = PromptEncoder.text, threading.Event(), threading.Event()

    def slowly(encoder, prompt, *more):
        if len(prompt) > 400:
            busy.set()
            assert done.wait(30)
        return text(encoder, prompt[:9], *more)

    monkeypatch.setattr(PromptEncoder, "text", slowly)
    with ThreadPoolExecutor(1) as threads:
        long = threads.submit(client.generate, "x" * 500, max_tokens=1)
        assert busy.wait(30)
        assert list(client.stream("y", max_tokens=3, timeout=20))
        done.set()
    assert long.result().token_ids


def test_output_that_is_not_read_is_bounded(client, monkeypatch):
    monkeypatch.setattr(streams, "MAX_UNREAD", 100)
    with pytest.raises(VoleryError, match=r"INVALID_ARGUMENT: .* over 100 tokens and logprobs"):
        client.generate([1], logprobs=20, ignore_eos=True)


def test_5_mib_each_way_is_within_the_limits(cluster, client, monkeypatch):
    assert client.run("everything", **request(exclude=["x" * (5 << 20)]))["items"]
    monkeypatch.setattr(cluster.engines[0]._vocabulary, "pieces", [b"x" * (1 << 20)] * 320)
    assert len(client.generate([1], max_tokens=5, ignore_eos=True).text) == 5 << 20


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_on_both_ports(tiny, tmp_path, mutual, capsys):
    authority, files = trustme.CA(), {}
    server, own = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.invalid")
    for name, blob in {
        "ca": authority.cert_pem,
        "cert": server.cert_chain_pems[0],
        "key": server.private_key_pem,
        "own_cert": own.cert_chain_pems[0],
        "own_key": own.private_key_pem,
    }.items():
        blob.write_to_path(files.setdefault(name, str(tmp_path / name)))
    api_options = {"tls_cert": files["cert"], "tls_key": files["key"]}
    with pytest.raises(SetupError, match="belong together"):
        ssl_context(ApiOptions(**api_options | {"tls_key": files["own_key"]}))
    plain, full = (
        Tls(ca=files["ca"]),
        Tls(ca=files["ca"], cert=files["own_cert"], key=files["own_key"]),
    )

    def over_grpc(tls):
        with (
            contextlib.suppress(VoleryError),
            Client(cluster.address, tls=tls, retry_s=0) as client,
        ):
            return bool(client.generate([1], max_tokens=1).token_ids)
        return False

    def over_http(tls):
        context = ssl.create_default_context(cafile=tls and tls.ca)
        if tls and tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with contextlib.suppress(OSError):
            return (
                opener.open(
                    f"{cluster.url.replace('http', 'https') if tls else cluster.url}/health"
                ).status
                == 200
            )
        return False

    async def in_asyncio():
        async with AsyncClient(cluster.address, tls=full) as client:
            return (await client.status()).model

    with LocalCluster(
        tiny[1], api_options=api_options | {"tls_client_ca": files["ca"] if mutual else None}
    ) as cluster:
        for over in (over_grpc, over_http):
            assert [over(tls) for tls in (None, Tls(), plain, full)] == [
                False,
                False,
                not mutual,
                True,
            ]
        assert cluster.run(in_asyncio()) == "tiny"
        flags = "--tls-ca", full.ca, "--tls-cert", full.cert, "--tls-key", full.key
        assert main(["status", "--address", cluster.address, *flags]) == 0


@pytest.fixture
def quiet_log(caplog):
    yield
    assert [x.getMessage() for x in caplog.get_records("call") if x.levelno >= logging.ERROR] == []


ALLOWED = {grpc.StatusCode[x] for x in ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED")}


@pytest.mark.parametrize("method", ["Generate", "GenerateStream", "Run"])
def test_no_grpc_message_is_an_internal_error(cluster, client, quiet_log, method):
    good = pb.GenerateRequest(text="hi", params={"max_tokens": 2})
    if method == "Run":
        good = pb.RunRequest(
            pipeline="everything",
            inputs={
                "query": {"text": "q"},
                "documents": {"integers": {}},
                "priors": {"integers": {}},
            },
        )
    call, served = getattr(VoleryStub(grpc.insecure_channel(cluster.address)), method), []

    @settings(max_examples=200)
    @given(messages(type(good).DESCRIPTOR))
    def check(fields):
        message = type(good)()
        for part in (good, type(good)(**fields)):
            message.MergeFrom(part)
        try:
            reply = call(message, timeout=60)
            served.append(list(reply) if method == "GenerateStream" else reply)
        except grpc.RpcError as error:
            assert error.code() in ALLOWED, error.details()

    check()
    assert served


CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    "/v1/completions": {
        "prompt": ["a", "b"],
        "max_tokens": 2,
        "echo": True,
        "logprobs": 1,
        "logit_bias": {"1": 1},
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]}
        ],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": {"type": "array", "items": {"minimum": 1}}},
        },
        "chat_template_kwargs": {"a": 1},
        "max_tokens": 2,
    },
    "/v1/pipelines/everything": {"inputs": request()},
}


@pytest.mark.parametrize("path", BODIES)
def test_no_http_body_is_a_server_error(cluster, client, quiet_log, path):
    keys = st.sampled_from(
        sorted({*bodies.ChatBody.model_fields, *bodies.CompletionBody.model_fields} - {"stream"})
    )
    assert cluster.post(path, BODIES[path])[0] == 200

    @settings(max_examples=200)
    @given(damaged(BODIES[path]) | st.builds(lambda k, x: BODIES[path] | {k: x}, keys, junk))
    def check(body):
        status, reply = cluster.post(path, body)
        assert status < 500, reply

    check()


def test_no_frame_takes_a_worker_down(cluster, client, quiet_log):
    endpoint = cluster.endpoints[0]
    asked = Request("a", [1, 2], greedy(3, stop=["x"], logit_bias={1: 1}), resumed=[[3]])
    good = msgpack.unpackb(
        frames.encode(Work([asked], ["b"], [frames.Run("c", "everything", request())])),
        strict_map_key=False,
    )

    async def send(data):
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        (link := Channel(reader, writer)).send(Hello(VERSION, endpoint.secret))
        await link.receive(Welcome)
        writer.write(len(data).to_bytes(4, "little") + data)
        link.send(Work([Request("last", [1], greedy(4))]))
        with contextlib.suppress(ConnectionError):
            while not any(
                x.request_id == "last" and x.finish_reason
                for x in (await link.receive(Step)).outputs
            ):
                pass
        link.close()

    @settings(max_examples=300)
    @given(damaged(good))
    def check(frame):
        cluster.run(send(msgpack.packb(frame)))
        assert cluster.workers[0].healthy

    check()
