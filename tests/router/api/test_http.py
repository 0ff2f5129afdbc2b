"""The HTTP API as the official `openai` package sees it, beside gRPC, with real engines."""

import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import openai
import pytest

from volery.client import Client

from support.engines import TOKENS, ids
from support.models import EN, EOS, GO, OK, VOCAB, save, scripted_model
from support.oracle import assert_greedy, logits_of
from support.servers import LocalCluster, eventually, idle

CONTEXT = 30_000
LOOPS = [[first, first + 1, first + 2, first] for first in range(0, 24, 3)]  # these never end
HI = [{"role": "user", "content": "hi"}]
IDS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def cluster(tiny):
    with LocalCluster(tiny[1], workers=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    model = scripted_model(
        *LOOPS, [*b">", *"né🦉好".encode(), EOS], [*b"#", OK, 0xFF, GO, EN, *b"D!x"]
    )
    folder = save(model, tmp_path_factory.mktemp("scripted"))
    with LocalCluster(folder, max_context=CONTEXT, kv_tokens=4 * CONTEXT) as cluster:
        yield cluster


def complete(cluster, prompt, extra=None, **options):
    return cluster.openai().completions.create(
        model="tiny", prompt=prompt, extra_body=extra, **options
    )


def test_http_and_grpc_give_the_same_tokens(cluster, tiny):
    options = {"max_tokens": 12, "seed": 5, "top_p": 0.9, "presence_penalty": 0.5, "n": 2}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    parts = [{"role": "user", "content": [{"type": "text", "text": x} for x in "ab"]}]
    with Client(cluster.address) as client:
        plain = client.generate("hi", logit_bias={7: 2}, **options, **extra)
        chat = client.chat([{"role": "user", "content": "a\nb"}], **options, **extra)
    reply = complete(cluster, "hi", extra | IDS, logit_bias={"7": 2}, **options)
    assert [(x.text, x.token_ids) for x in reply.choices] == [
        (x.text, x.token_ids) for x in plain.choices
    ]
    options["max_completion_tokens"] = options.pop("max_tokens")
    reply = cluster.openai().chat.completions.create(
        model="tiny", messages=parts, extra_body=extra | IDS, **options
    )
    assert [(x.message.content, x.token_ids) for x in reply.choices] == [
        (x.text, x.token_ids) for x in chat.choices
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (chat.prompt_tokens, 24)
    assert (reply.object, reply.choices[1].message.role) == ("chat.completion", "assistant")


def test_a_batch_of_token_prompts_streamed_by_the_async_client(cluster, tiny):
    prompts, options = [ids(9, 1), ids(14, 2), ids(3, 3)], {"n": 2, "temperature": 0}

    async def stream():
        async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="-") as client:
            chunks = await client.completions.create(
                model="tiny",
                prompt=prompts,
                stream=True,
                stream_options={"include_usage": True},
                extra_body=IDS,
                **options,
            )
            return [chunk async for chunk in chunks]

    whole, (*chunks, last) = complete(cluster, prompts, IDS, **options), asyncio.run(stream())
    for index, choice in enumerate(whole.choices):
        assert_greedy(tiny[0], prompts[index // 2], choice.token_ids, allowed=TOKENS)
        own = [x.choices[0] for x in chunks if x.choices[0].index == index == choice.index]
        assert "".join(x.text for x in own) == choice.text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens, len(last.charges)) == ([], 26 + 6 * 16, 3)
    assert {(x.id, x.usage) for x in chunks} == {(last.id, None)}


def test_cached_tokens_and_the_salt(cluster):
    replies = [complete(cluster, ids(41, 7), {"cache_salt": salt}) for salt in "aab"]
    assert [x.usage.prompt_tokens_details.cached_tokens for x in replies] == [0, 40, 0]


def test_echo_gives_the_logprobs_of_transformers_also_on_a_cache_hit(cluster, tiny):
    prompt = [*b"fourteen bytes"]
    table = logits_of(tiny[0], prompt).log_softmax(-1)
    expected = [table[i, token].item() for i, token in enumerate(prompt[1:])]
    for max_tokens in (0, 1, 1):
        reply = complete(cluster, prompt, echo=True, logprobs=1, max_tokens=max_tokens, n=2)
        for choice in reply.choices:
            found = choice.logprobs
            assert choice.text.startswith("fourteen bytes")
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            assert found.token_logprobs[1:14] == pytest.approx(expected, abs=1e-4)
            assert found.text_offset == list(range(14 + max_tokens))
            best = [max(top.values()) for top in found.top_logprobs[1:14]]
            assert best == pytest.approx(table[:13, :TOKENS].max(-1).values.tolist(), abs=1e-4)
    found = complete(cluster, "né!", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert found.tokens == ["<|bos|>", "n", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert found.text_offset == [0, 0, 1, 1, 2]


def test_chat_logprobs_are_strict_json_and_spell_the_text(cluster):
    asked = {"messages": HI, "logprobs": True, "top_logprobs": 5, "top_k": 1, "max_tokens": 6}
    (choice,) = cluster.post("/v1/chat/completions", asked | IDS)[1]["choices"]
    entries = choice["logprobs"]["content"]
    assert [len(x["top_logprobs"]) for x in entries] == [5] * 6
    spelt = bytes(byte for x in entries for byte in x["bytes"])
    assert spelt.decode(errors="replace") == choice["message"]["content"]


def test_tokenize_detokenize_models_and_health(cluster):
    tokens = cluster.post("/tokenize", {"prompt": "né"})[1]["tokens"]
    assert tokens == [256, *"né".encode()]
    assert cluster.post("/detokenize", {"tokens": tokens})[1] == {"prompt": "<|bos|>né"}
    chat = cluster.post("/tokenize", {"messages": HI})[1]
    with Client(cluster.address) as client:
        assert chat["count"] == client.chat(HI, max_tokens=1).prompt_tokens
    assert (chat["tokens"].count(256), chat["max_model_len"]) == (1, 512)
    assert [(x.id, x.max_model_len) for x in cluster.openai().models.list()] == [("tiny", 512)]
    assert cluster.openai().models.retrieve("tiny").id == "tiny"
    assert cluster.post("/health", method="GET") == (200, {"ready": True})
    assert "/v1/rerank" in cluster.post("/openapi.json", method="GET")[1]["paths"]


def test_with_no_worker_it_is_not_healthy(tiny):
    with LocalCluster(tiny[1], workers=0, router={"worker_wait_s": 0}) as cluster:
        assert cluster.post("/health", method="GET")[0] == 503
        assert cluster.post("/v1/completions", {"prompt": "x", "stream": True})[0] == 503


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        *[({"prompt": x}, "prompt") for x in ("", [], [[]], ["a", ""], [VOCAB], [-1], [1] * 517)],
        ({"prompt": [[1], ["a"]]}, "prompt[1][0]"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        *[({"logit_bias": {x: 1}}, "logit_bias") for x in ("-1", "x", str(VOCAB))],
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"min_new_tokens": 3}, "min_new_tokens"),
        ({"mirostat": 2}, "mirostat"),
        ({"bid": -1}, "bid"),
        ({"guided_regex": "(a"}, "regex"),
        ({"choice": ["a", "b"]}, "choice"),
        ({"json_object": True}, "json_object"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": HI, "reasoning_effort": "lots"}, "reasoning_effort"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"messages": HI, "tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"messages": HI, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HI, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"messages": [{"role": "cat", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "text": ""}]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_a_bad_request_gets_400_with_its_name_before_any_event(cluster, body, param, stream):
    chat = "messages" in body
    body = ({} if chat else {"prompt": "x"}) | body | {"stream": stream}
    status, reply = cluster.post(f"/v1/{'chat/' * chat}completions", body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert reply["error"]["message"].startswith(param)


def test_a_prompt_is_cut_to_the_tokens_that_are_asked_for(cluster):
    def kept(prompt, tokens, max_tokens=0, **more):
        extra = {"truncate_prompt_tokens": tokens, **more}
        return complete(cluster, prompt, extra, echo=True, max_tokens=max_tokens)

    assert kept("abcdef", 4).choices[0].text == "<|bos|>def"
    assert kept("abcdef", 4, truncation_side="right").choices[0].text == "<|bos|>abc"
    assert [x.text for x in kept([[*b"abcdef"], [*b"gh"]], 4).choices] == ["cdef", "gh"]
    assert kept("x" * 99_999, -1, max_tokens=12).usage.prompt_tokens == 512 - 12
    chat = {"messages": [{"role": "user", "content": "x" * 999}], "stop_token_ids": [*range(300)]}
    _, reply = cluster.post("/v1/chat/completions", chat | {"truncate_prompt_tokens": -1})
    assert reply["usage"]["prompt_tokens"] == 512 - 128
    with pytest.raises(openai.BadRequestError, match="600 tokens leave no room"):
        kept("x" * 999, 600)


def test_min_tokens_and_bad_words_reach_the_worker(scripted):
    def tokens(**extra):
        reply = complete(scripted, [*b">"], extra | {"return_token_ids": True}, temperature=0)
        return reply.choices[0].token_ids

    assert tokens() == [*"né🦉好".encode(), EOS]
    assert EOS not in tokens(min_tokens=16)
    assert tokens(bad_words=["né"])[:3] != [*"né".encode()]


def test_every_reply_names_its_request(cluster):
    create = cluster.openai().completions.with_raw_response.create
    reply = create(model="tiny", prompt="a", max_tokens=1)
    assert reply.headers["x-request-id"] == reply.parse().id
    for stream in (False, True):
        reply = create(model="tiny", prompt="a", stream=stream, extra_headers={"X-Request-Id": "7"})
        assert reply.headers["x-request-id"] == "7"
        reply.http_response.close()
    with pytest.raises(openai.NotFoundError) as raised:
        cluster.openai().get("/nowhere", cast_to=object)
    assert raised.value.request_id.startswith("req-")
    assert cluster.post("/version", method="GET") == (200, {"version": version("volery")})


def test_other_errors_have_openais_shape_too(cluster):
    with pytest.raises(openai.NotFoundError, match="serves 'tiny', not 'gpt'"):
        cluster.openai().chat.completions.create(model="gpt", messages=HI)
    for status, call in [
        (400, {"body": b'{"prompt": "\\ud800"}'}),
        (400, {"body": b'{"prompt": "x", "top_p": NaN}'}),
        (400, {"body": b"[]"}),
        (400, {"body": b""}),
        (400, {"body": {"prompt": "x"}, "headers": {"X-Volery-Bid": "lots"}}),
        (405, {"method": "GET"}),
        (413, {"body": b"", "headers": {"Content-Length": str(33 << 20)}}),
        (415, {"body": {"prompt": "x"}, "headers": {"Content-Type": "text/plain"}}),
    ]:
        found, reply = cluster.post("/v1/completions", **call)
        assert (found, list(reply["error"])) == (status, ["message", "type", "param", "code"])
    assert cluster.post("/v1/completions", {"prompt": "x", "stop": None, "other": None})[0] == 200


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        (b">", {}, "né🦉好", "stop"),
        (b">", {"max_tokens": 5}, "né\ufffd", "length"),
        (b"#", {"stop": "END!"}, "ok\ufffdgo ", "stop"),
        (b"#", {"stop": ["END!"], "max_tokens": 5}, "ok\ufffdgo END", "length"),
    ],
)
def test_text_is_whole_streamed_or_not(scripted, prompt, options, text, reason):
    (whole,) = complete(scripted, [*prompt], temperature=0, **options).choices
    chunks = [
        x.choices[0] for x in complete(scripted, [*prompt], temperature=0, stream=True, **options)
    ]
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert ("".join(x.text for x in chunks), chunks[-1].finish_reason) == (text, reason)


def test_eight_streams_get_their_own_tokens_though_one_is_read_late(scripted):
    def start(loop):
        return complete(scripted, loop[:1], IDS, temperature=0, max_tokens=300, stream=True)

    def read(stream):
        return [token for chunk in stream for token in chunk.choices[0].token_ids]

    slow, *others = map(start, LOOPS)
    with ThreadPoolExecutor(7) as threads:
        quick = list(threads.map(read, others))
    assert [read(slow), *quick] == [loop[1:] * 100 for loop in LOOPS]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [[0], [[0], [3]]])
def test_a_client_that_hangs_up_frees_its_blocks(scripted, stream, prompt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": CONTEXT - 9, "stream": stream}
    connection = http.client.HTTPConnection(scripted.url.removeprefix("http://"))
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    with Client(scripted.address) as client:
        eventually(lambda: client.status().workers[0].running == len(prompt))
        connection.close()
        eventually(lambda: idle(client))
        assert client.status().workers[0].kv_blocks_cached < CONTEXT // 8  # it did not finish
    assert scripted.fleet.links[0].view.num_in_flight == 0


def test_a_failure_in_mid_stream_is_an_error_event(scripted, monkeypatch):
    stream = complete(scripted, [0], temperature=0, max_tokens=CONTEXT - 9, stream=True)
    next(stream)
    decoder = scripted.engines[0].runner.decoder
    logits = decoder.logits
    monkeypatch.setattr(type(decoder), "logits", lambda _, x: logits(x) * float("nan"))
    with pytest.raises(openai.APIError, match="NaN"):
        list(stream)


@pytest.mark.parametrize("chat", [False, True])
def test_a_hot_prefix_uses_both_workers(tiny, chat):
    body = ({"messages": HI} if chat else {"prompt": ids(40)}) | {"max_tokens": 50} | IDS
    with LocalCluster(tiny[1], workers=2) as cluster, ThreadPoolExecutor(64) as threads:
        with cluster.holding_rounds():
            path = f"/v1/{'chat/' * chat}completions"
            calls = [threads.submit(cluster.post, path, body) for _ in range(64)]
            workers = cluster.fleet.dispatcher.workers
            eventually(lambda: sum(view.num_in_flight for view in workers) == 64)
            assert min(view.num_in_flight for view in workers) >= 12
        assert {call.result()[0] for call in calls} == {200}
