"""A request's nodes are counted before it is parsed, and heavy work is not done on the loop."""

import json
import threading

import grpc
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.protos import volery_pb2 as pb
from volery.router.api.http.generation.completions import CompletionWriter
from volery.router.limits import sizes
from volery.router.limits.sizes import NodeCount
from volery.router.prompts import PromptEncoder

from support.servers import LocalCluster

texts = st.text('a"\\,[{é', max_size=5)
values = st.recursive(
    st.integers() | st.none() | texts,
    lambda x: st.lists(x, min_size=1) | st.dictionaries(texts, x, min_size=1),
    max_leaves=12,
)


def nodes(value):
    """Values inside it, and all strings and containers."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str)
    inner = [nodes(x) for x in (value.values() if isinstance(value, dict) else value)]
    keys = len(value) * isinstance(value, dict)
    return len(value) + sum(x for x, _ in inner), 1 + keys + sum(x for _, x in inner)


@given(values, st.integers(1, 9))
def test_json_is_counted_exactly_however_it_is_sliced(value, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "_SLICE_BYTES", slice_bytes)
        (count := NodeCount()).add_json(json.dumps(value).encode())
    assert (count.values, count.objects) == nodes(value)


def test_a_message_is_counted_by_its_fields_and_packed_numbers():
    message = pb.GenerateRequest(token_ids={"ids": [1, 300, -1]}, params={"stop": ["a", "b"]})
    (count := NodeCount()).add_message(message.SerializeToString(), message.DESCRIPTOR)
    assert (count.values, count.objects) == (5 + 3, 5)


@pytest.fixture(scope="module")
def cluster(tiny):
    with LocalCluster(tiny[1], kv_tokens=8192) as cluster:
        yield cluster


HI = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        ("/v1/chat/completions", {"chat_template_kwargs": {"x": [0] * 2_000_000}}, "524,288"),
        ("/v1/chat/completions", {"x": [[]] * 600_000}, "262,144 strings, lists and objects"),
        ("/v1/chat/completions", {"x": [0] * 4_200_000}, "4,194,304 values"),
        ("/detokenize", {"tokens": [1] * 2_000_000}, "1048576"),
    ],
    ids=["template values", "objects", "values", "ids"],
)
def test_too_many_nodes_are_refused_by_their_limit(cluster, path, body, limit):
    status, reply = cluster.post(path, body | ({"messages": HI} if "chat" in path else {}))
    assert (status, limit in reply["error"]["message"]) == (400, True)


def test_grpc_counts_nodes_too(cluster):
    empty_messages = pb.GenerateRequest(chat={"messages": [{}] * 600_000}).SerializeToString()
    with grpc.insecure_channel(cluster.address) as channel:
        call = channel.unary_unary("/volery.v1.Volery/Generate")
        for wire, problem in ((empty_messages, "262,144 strings"), (b"\xff", "is not a volery.v1")):
            with pytest.raises(grpc.RpcError, match=problem):
                call(wire)


@pytest.mark.parametrize(
    ("path", "body", "owner", "method"),
    [
        ("/detokenize", {"tokens": [65] * 100_000}, PromptEncoder, "decode"),
        (
            "/tokenize",
            {"messages": HI, "chat_template_kwargs": {"x": [0] * 9999}},
            PromptEncoder,
            "chat",
        ),
        (
            "/v1/completions",
            {"prompt": [1] * 400, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 1},
            CompletionWriter,
            "choice",
        ),
    ],
)
def test_heavy_work_is_not_done_on_the_loop(cluster, monkeypatch, path, body, owner, method):
    async def this_thread():
        return threading.current_thread()

    threads, work = set(), getattr(owner, method)
    monkeypatch.setattr(
        owner, method, lambda *args: threads.add(threading.current_thread()) or work(*args)
    )
    assert cluster.post(path, body)[0] == 200
    assert threads
    assert cluster.run(this_thread()) not in threads


@pytest.mark.parametrize("odd", [b'"\\ud83e"', b"NaN", b"1e999", b"01", b'"\xff"', b"[" * 2000])
def test_a_body_of_very_many_numbers_is_judged_like_any_other(odd):
    numbers = b"1,-2.5e3," * 300_000
    assert NodeCount().loads(text := b'[%b"\\ud83e\\udd89"]' % numbers) == orjson.loads(text)
    for text in (b"[%b]" % odd, b"[%b%b]" % (numbers, odd)):
        with pytest.raises(orjson.JSONDecodeError):
            NodeCount().loads(text)
