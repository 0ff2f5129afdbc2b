"""Clients that send too much, too slowly, or do not read."""

import contextlib
import json
import queue
import socket
from http.client import HTTPResponse

import grpc
import pytest

from volery.client import Client
from volery.router.limits import buffers

from support.servers import LocalCluster, eventually, idle

POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
MIB = 1 << 20


@pytest.fixture(scope="module")
def cluster(tiny):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("SILENCE_S", "UNREAD_S"):
            patch.setattr(buffers, name, 3)
        patch.setattr(buffers, "WHOLE_REQUEST_S", 5)
        patch.setattr(buffers, "MAX_UNFINISHED_BYTES", 40 * MIB)
        with LocalCluster(tiny[1]) as cluster:
            yield cluster


@pytest.fixture
def connect(cluster):
    with contextlib.ExitStack() as stack:

        def connect(sent=b""):
            address = "127.0.0.1", cluster.service.http_port
            connection = stack.enter_context(socket.create_connection(address, 30))
            with contextlib.suppress(ConnectionError):
                connection.sendall(sent)
            return connection

        yield connect
    held = cluster.service.router.buffers
    eventually(lambda: not (held.requests.total_bytes or held.replies.total_bytes))
    eventually(lambda: not held.held.total)


def refusal(connection):
    (response := HTTPResponse(connection)).begin()
    return response.status, json.loads(response.read())["error"]["message"]


def test_a_head_has_a_limit(cluster, connect):
    assert cluster.post("/health", None, {"Cookie": "x" * 60_000}, "GET")[0] == 200
    for head in (b"X: %b\r\n\r\n" % (b"x" * 66_000), b"X: x\r\n" * 12_000, b"X: " + b"x" * MIB):
        connection = connect(b"GET /health HTTP/1.1\r\n" + head)
        assert refusal(connection) == (431, "the request line and headers are over 64 KiB")


def test_silence_has_a_deadline_wherever_it_falls(connect):
    mute, in_head = connect(), connect(POST)
    in_body = connect(POST + b"Content-Length: 9\r\n\r\n{")
    assert refusal(in_head) == refusal(in_body) == (408, "the client was silent for 3 s")
    assert mute.recv(1) == b""


def test_a_trickle_has_a_deadline(connect):
    connection = connect(POST + b"Content-Length: 999\r\n\r\n")
    connection.settimeout(0.2)
    for _ in range(300):
        with contextlib.suppress(TimeoutError):
            connection.recv(1, socket.MSG_PEEK)
            break
        connection.sendall(b" ")
    assert refusal(connection) == (408, "the request did not arrive within 5 s")


def test_stalled_uploads_make_way_for_a_new_request(cluster, connect):
    upload = POST + b"Content-Length: %d\r\n\r\n" % (32 * MIB) + b" " * (19 * MIB)
    first, *_ = (connect(upload) for _ in range(3))
    status, message = refusal(first)
    assert (status, "40 MiB of unfinished requests" in message) == (429, True)
    assert cluster.post("/v1/completions", b'{"prompt": "x"}' + b" " * (4 * MIB))[0] == 200


def test_a_grpc_call_with_no_message_has_a_deadline(cluster):
    never = queue.SimpleQueue()
    with grpc.insecure_channel(cluster.address) as channel:
        call = channel.stream_unary("/volery.v1.Volery/Generate")
        with pytest.raises(grpc.RpcError, match="did not arrive within 5 s"):
            call(iter(never.get, None), timeout=30)
    never.put(None)


def test_a_reader_that_stalls_is_dropped(cluster, connect, monkeypatch):
    monkeypatch.setattr(cluster.engines[0]._vocabulary, "pieces", [b"x" * MIB] * 320)
    body = json.dumps({"prompt": [1], "max_tokens": 40, "ignore_eos": True}).encode()
    connection = connect(POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    replies = cluster.service.router.buffers.replies
    eventually(lambda: replies.total_bytes)
    eventually(lambda: not replies.total_bytes)
    with contextlib.suppress(ConnectionError):
        assert len(connection.makefile("rb").read()) < 40 * MIB
    with Client(cluster.address) as client:
        eventually(lambda: idle(client))


def test_a_stalled_grpc_call_makes_way_for_a_newer_one(cluster):
    never = queue.SimpleQueue()
    with grpc.insecure_channel(cluster.address) as channel:
        start = channel.stream_unary("/volery.v1.Volery/Status").future
        older = start(iter(never.get, None))
        eventually(lambda: cluster.service.router.buffers.requests.total_bytes)
        newer = start(iter((later := queue.SimpleQueue()).get, None))
        assert "40 MiB of unfinished requests" in older.exception().details()
        later.put(b"")
        assert newer.result()
    never.put(None)
    later.put(None)
