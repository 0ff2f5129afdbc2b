"""However a request ends, its body and prompts go at once, with no collection of garbage."""

import contextlib
import gc
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from volery.protos import volery_pb2 as pb
from volery.router.api.http.generation.bodies import CompletionBody
from volery.router.core import CheckedIds, Generation
from volery.router.limits import buffers

from support.servers import LocalCluster, eventually

POST = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
GENERATE = pb.GenerateRequest(token_ids={"ids": [1]}).SerializeToString()


@contextlib.contextmanager
def leaving_nothing():
    """Of the objects that the block makes, none of a request's may outlive it."""

    def left():
        kinds = CompletionBody, CheckedIds, Generation, pb.GenerateRequest
        found = gc.get_objects()
        uploads = [x for x in gc.get_referents(*found) if type(x) is bytearray and b"upload" in x]
        return uploads or [x for x in found if type(x) in kinds]

    gc.freeze()
    gc.disable()
    try:
        yield
        eventually(lambda: not left(), 5)
    finally:
        gc.enable()
        gc.unfreeze()


def test_no_request_waits_for_a_collection(tiny, monkeypatch):
    monkeypatch.setattr(buffers, "SILENCE_S", 0.5)
    options = {"max_queue": 2, "max_moves": 0, "worker_wait_s": 0.1}
    with LocalCluster(tiny[1], router=options) as cluster:
        held = cluster.service.models.find().open

        def status(prompt, **more):
            return cluster.post("/v1/completions", {"prompt": prompt, "max_tokens": 1} | more)[0]

        def send(body, missing=0):
            connection = socket.create_connection(("127.0.0.1", cluster.service.http_port), 30)
            connection.sendall(POST + b"Content-Length: %d\r\n\r\n%b" % (len(body) + missing, body))
            return connection

        with leaving_nothing(), send(b"upload", missing=1) as stalled:
            assert b" 408 " in stalled.recv(100)
        with leaving_nothing():
            assert status([[1], [2]]) == 200
        with (
            leaving_nothing(),
            cluster.holding_rounds(),
            send(json.dumps({"prompt": [[1], [2]]}).encode()),  # fills the queue, and hangs up
            grpc.insecure_channel(cluster.address) as channel,
        ):
            eventually(lambda: held.total == 2)
            for prompt in ([1], [[1]] * 100):
                assert status(prompt) == status(prompt, stream=True) == 429
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                channel.unary_unary("/volery.v1.Volery/Generate")(GENERATE)

        cluster.engines[0].step = list
        with leaving_nothing(), ThreadPoolExecutor(1) as threads:
            lost = threads.submit(status, [[1], [2]])
            eventually(lambda: cluster.engines[0].busy)
            cluster.kill(0)
            assert lost.result() in (500, 503)  # as it had been sent, or still was queued
