"""What clients and gateways really send: keys of their own, and headers that ask for HTTP/2."""

import copy
import json
import socket
from http.client import HTTPResponse

import pytest

from volery.client import Client, VoleryError
from volery.cluster.builtin import specs as builtin

from support.chats import TAGGED, Ventriloquist, chat_tokenizer, tool
from support.models import random_model, save
from support.pipelines import everything, request
from support.servers import LocalCluster

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
GREEDY = {"temperature": 0, "max_tokens": 4, "stream_options": {"include_usage": True}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "3", "tool_call_id": "1"},
]
BODIES = {
    "/v1/chat/completions": GREEDY
    | {
        "messages": MESSAGES,
        "tools": [tool("f")],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
    },
    "/v1/completions": GREEDY | {"prompt": "hi", "response_format": {"type": "json_object"}},
    "/v1/rerank": {
        "model": "reranker",
        "query": "q",
        "documents": [{"text": "d"}],
        "return_documents": False,
    },
    "/v1/embeddings": {"input": "a"},
    "/v1/pipelines/everything": {"inputs": request()},
    "/tokenize": {"messages": MESSAGES},
    "/detokenize": {"tokens": [1]},
}
ADDED = {"provider_specific_fields": {"refusal": None}, "cache_control": {"type": "ephemeral"}}
ADDED |= {"prompt_cache_retention": "24h", "priority": 0, "metadata": {}, "x_trace": [1]}


@pytest.fixture(scope="module")
def tokenizer():
    (tokenizer := chat_tokenizer(TAGGED)).add_tokens(["yes", "no"])
    return tokenizer


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tokenizer):
    folder = save(random_model(model_type="llama"), tmp_path_factory.mktemp("open"))
    tokenizer.save_pretrained(folder)
    specs = builtin.reranker(str(folder), True, "pair"), builtin.embedder(str(folder), True)
    with LocalCluster(folder, pipelines=[everything(folder)], specs=specs) as cluster:
        yield cluster


def with_keys_everywhere(value):
    """But not inside a schema or a pipeline's inputs, whose keys are the caller's data."""
    if isinstance(value, list):
        return [with_keys_everywhere(x) for x in value]
    if not isinstance(value, dict):
        return value
    own = "parameters", "inputs"
    return {k: x if k in own else with_keys_everywhere(x) for k, x in value.items()} | ADDED


def answer_of(cluster, path, body):
    status, reply = cluster.post(path, copy.deepcopy(body))
    assert status == 200, reply
    kept = "choices", "results", "data", "outputs", "tokens", "prompt"
    return json.dumps([reply.get(key) for key in kept])


@pytest.mark.parametrize("path", BODIES)
def test_keys_that_change_nothing_pass_at_any_depth(cluster, path):
    body = BODIES[path]
    assert answer_of(cluster, path, with_keys_everywhere(body)) == answer_of(cluster, path, body)


@pytest.mark.parametrize(
    ("key", "neutral", "other"),
    [
        ("echo", False, True),
        ("min_new_tokens", 0, 5),
        ("typical_p", 1.0, 0.5),
        ("bad_words_ids", [], [[1]]),
    ],
)
def test_a_parameter_that_is_not_supported_passes_only_where_it_is_neutral(
    cluster, key, neutral, other
):
    path = "/v1/chat/completions"
    assert cluster.post(path, BODIES[path] | {key: neutral})[0] == 200
    status, reply = cluster.post(path, BODIES[path] | {key: other})
    assert (status, reply["error"]["message"]) == (400, f"{key}: is not supported")


@pytest.mark.parametrize(
    ("more", "param", "meant"),
    [
        ({"temprature": 0}, "temprature", "temperature"),
        ({"maxTokens": 1}, "maxTokens", "max_tokens"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, "messages[0].contnet", "content"),
    ],
)
def test_a_near_miss_is_refused(cluster, more, param, meant):
    status, reply = cluster.post("/v1/chat/completions", {"messages": MESSAGES} | more)
    assert (status, reply["error"]["param"]) == (400, param)
    assert reply["error"]["message"].endswith(f"did you mean {meant}?")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "x" * 600}),
        ("/v1/completions", {"prompt": "x" * 600_000}),
        ("/v1/completions", {"prompt": [1] * 500, "max_tokens": 100}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "x" * 600}]}),
        ("/v1/embeddings", {"input": "x" * 600}),
    ],
)
def test_an_overflow_has_openais_code_and_words(cluster, path, body):
    error = cluster.post(path, body)[1]["error"]
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 512 tokens" in error["message"]


def test_special_tokens_can_be_shown_and_can_stop(cluster, tokenizer, monkeypatch):
    Ventriloquist(tokenizer, monkeypatch).say("a<|turn|>b")
    with Client(cluster.address) as client:
        for options, text in [
            ({}, "ab"),
            ({"skip_special_tokens": False}, "a<|turn|>b"),
            ({"stop": "<|turn|>"}, "a"),
        ]:
            reply = cluster.post("/v1/completions", {"prompt": "x"} | options)[1]
            assert reply["choices"][0]["text"] == client.generate("x", **options).text == text


@pytest.mark.parametrize("depth", [65, 1000])
def test_a_schema_that_is_too_deep_is_a_bad_request(cluster, depth):
    schema = '{"items": ' * depth + "{}" + "}" * depth
    function = f'{{"name": "f", "strict": true, "parameters": {schema}}}'
    for more in (
        f'"guided_json": {schema}',
        f'"guided_json": {json.dumps(schema)}',
        f'"tools": [{{"type": "function", "function": {function}}}]',
    ):
        body = f'{{"messages": [{{"role": "user"}}], {more}}}'
        status, reply = cluster.post("/v1/chat/completions", body)
        assert (status, "more than 64 deep" in reply["error"]["message"]) == (400, True)
    with Client(cluster.address) as client, pytest.raises(VoleryError, match="more than 64 deep"):
        client.generate("x", json_schema=schema)


@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize(
    "framed",
    [b"Content-Length: 16\r\n\r\n%b", b"Transfer-Encoding: chunked\r\n\r\n10\r\n%b\r\n0\r\n\r\n"],
)
def test_an_upgrade_is_declined_and_the_body_kept(cluster, framed, pieces):
    sent = (
        b"POST /detokenize HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    ) + framed % b'{"tokens": [65]}'
    cut = sent.index(b"\r\n\r\n") + 4 if pieces == 2 else len(sent)
    with socket.create_connection(("127.0.0.1", cluster.service.http_port), 30) as connection:
        for _ in range(2):
            connection.sendall(sent[:cut])
            cluster.post("/health", method="GET")  # by now the router has read that
            connection.sendall(sent[cut:])
            (response := HTTPResponse(connection)).begin()
            assert (response.status, response.read()) == (200, b'{"prompt":"A"}')


def test_an_earlier_replys_refusal_is_text_and_its_thinking_is_dropped(cluster):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "refusal", "refusal": "No."}]
    given, plain = ({"messages": [{"role": "assistant", "content": x}]} for x in (parts, "No."))
    assert answer_of(cluster, "/tokenize", given) == answer_of(cluster, "/tokenize", plain)
