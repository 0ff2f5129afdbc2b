"""Many clients at once: they fill the router, send nothing, stop half-way, or do not read."""

import contextlib
import queue
import selectors
import socket
import time
from collections.abc import Iterable, Iterator
from functools import partial

from volery.bench.suites.overload.cluster import CONTEXT, TENANTS
from volery.bench.suites.overload.raw_client import (
    COMPLETIONS,
    TIMEOUT_S,
    RawClient,
    outcome_of,
    reply_on,
)
from volery.bench.suites.overload.requests import ONE_TOKEN, SERVED, Case
from volery.protos import volery_pb2 as pb
from volery.router.api.http.bodies import MAX_BATCH
from volery.router.limits.buffers import SILENCE_S, UNREAD_S
from volery.router.limits.quotas import MAX_OPEN_REQUESTS, MAX_UNTOKENISED_CHARACTERS
from volery.router.limits.sizes import MAX_REQUEST_BYTES
from volery.router.prompts import MAX_PROMPT_CHARACTERS

IDLE_CONNECTIONS = 5000
_ENDLESS = {"max_tokens": CONTEXT // 2, "ignore_eos": True}
_LARGE_REPLY = {"prompt": [300] * 800, "max_tokens": 1, "echo": True, "logprobs": 20, "n": 128}


def crowd_cases(client: RawClient) -> Iterator[Case]:
    def crowd(path: str, body: object, count: int, tenants: int = TENANTS) -> str:
        requests = [client.request(path, body, tenant) for tenant in range(tenants)]
        return _first_refusal(client, (requests[i % tenants] for i in range(count)))

    many = {"prompt": [[7]] * MAX_BATCH} | _ENDLESS
    long = {"prompt": [[7 + i] * (CONTEXT // 2) for i in range(32)]} | _ENDLESS
    text = {"prompt": " a" * (MAX_PROMPT_CHARACTERS // 2)}
    held = {"prompt": "hi", "x": "x" * (MAX_REQUEST_BYTES - 100)} | _ENDLESS
    texts = MAX_UNTOKENISED_CHARACTERS // MAX_PROMPT_CHARACTERS
    for name, expected, *sent in [
        ("open requests", f"{MAX_OPEN_REQUESTS:,} open", COMPLETIONS, many, 34),
        ("one tenant's requests", "tenant_share", COMPLETIONS, many, 18, 1),
        ("queued tokens", "max_queue_tokens", COMPLETIONS, long, 10),
        ("text to tokenise", f"{MAX_UNTOKENISED_CHARACTERS:,} char", "/tokenize", text, texts + 4),
        ("large open requests", "bytes of large requests", COMPLETIONS, held, 12),
    ]:
        yield Case(f"HTTP too many {name}", partial(crowd, *sent), expected)  # type: ignore[arg-type]

    upload = client.request(COMPLETIONS, b" " * MAX_REQUEST_BYTES)[: 31 << 20]
    unfinished = "256 MiB of unfinished"
    yield Case(
        "HTTP 40 stalled uploads", partial(_first_refusal, client, [upload] * 40), unfinished
    )
    yield Case("gRPC 40 calls with no message", partial(_silent_calls, client), unfinished)
    for name, port in (("HTTP", client.http_port), ("gRPC", client.grpc_port)):
        idle = partial(_idle_connections, client, port)
        yield Case(f"{name} {IDLE_CONNECTIONS:,} idle connections", idle, "^closed$")
    yield Case("HTTP a slow reader", partial(_slow_reader, client), SERVED)
    yield Case("HTTP 8 stalled readers", partial(_stalled_readers, client), "^closed$")
    yield Case("gRPC 2 stalled readers", partial(_stalled_streams, client), "wait to be read")


def _first_refusal(client: RawClient, requests: Iterable[bytes]) -> str:
    """Then all hang up."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as replies:
        for request in requests:
            connection = stack.enter_context(client.connect(client.http_port, request))
            replies.register(connection, selectors.EVENT_READ, connection)
        refusals = [reply_on(key.data) for key, _ in replies.select(TIMEOUT_S)]
        return min(refusals, key=lambda text: not text.startswith("429"), default="")


def _silent_calls(client: RawClient) -> str:
    ended: queue.SimpleQueue[object] = queue.SimpleQueue()
    never: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    calls = [client.start("Generate", iter(never.get, b"")) for _ in range(40)]
    for call in calls:
        call.add_done_callback(ended.put)
    refusal = outcome_of(ended.get())
    for call in calls:
        call.cancel()
        never.put(b"")
    return refusal


def _idle_connections(client: RawClient, port: int) -> str:
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(client.connect(port)) for _ in range(IDLE_CONNECTIONS)]
        if refusal := client.post(COMPLETIONS, ONE_TOKEN) or client.generate():
            return refusal
        try:
            for connection in idle:
                connection.settimeout(2 * SILENCE_S)
                with contextlib.suppress(ConnectionError):
                    while connection.recv(4096):
                        pass
        except TimeoutError:
            return "still open"
    return "closed"


def _slow_reader(client: RawClient) -> str:
    with client.connect(client.http_port, client.request(COMPLETIONS, _LARGE_REPLY)) as connection:
        return reply_on(_Slow(fileno=connection.detach()))


class _Slow(socket.socket):
    def recv_into(self, buffer: object, size: int = 0, flags: int = 0) -> int:
        self.setblocking(True)
        time.sleep(0.01)
        return super().recv_into(memoryview(buffer)[: 64 << 10])  # type: ignore[arg-type]


def _stalled_readers(client: RawClient) -> str:
    with contextlib.ExitStack() as stack:
        requests = (client.request(COMPLETIONS, _LARGE_REPLY, i % TENANTS) for i in range(8))
        readers = [stack.enter_context(client.connect(client.http_port, x)) for x in requests]
        for connection in readers:
            connection.recv(1, socket.MSG_PEEK)
        time.sleep(UNREAD_S + 5)
        return " and ".join({reply_on(connection) or "served" for connection in readers})


def _stalled_streams(client: RawClient) -> str:
    """They are read only when the worker has nothing more to do for them."""
    params = {"n": 16, "logprobs": 20} | _ENDLESS
    request = pb.GenerateRequest(text="hi", params=params).SerializeToString()
    calls = [client.start("GenerateStream", [request], tenant) for tenant in range(2)]
    for call in calls:
        next(call)
    deadline = time.monotonic() + TIMEOUT_S
    while client.status().workers[0].running > 1 and time.monotonic() < deadline:
        time.sleep(0.5)
    return " and ".join(set(map(outcome_of, calls)))
