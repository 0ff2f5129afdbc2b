"""Single requests: for each limit, the costliest that is within it, and one that is not."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import orjson

from volery.bench.suites.overload.cluster import CONTEXT, MAX_ITEMS
from volery.bench.suites.overload.raw_client import CHAT, COMPLETIONS, RawClient
from volery.common.text.chats import MAX_MESSAGES, MAX_TEMPLATE_VALUES
from volery.protos import volery_pb2 as pb
from volery.protos.api import sampling
from volery.protos.api.schemas import MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH
from volery.protos.pipeline.messages import MAX_UPLOAD_BYTES
from volery.protos.pipeline.values import value_to_proto
from volery.router.accounts.billing import MAX_LABEL_CHARACTERS
from volery.router.api.http.bodies import MAX_BATCH
from volery.router.api.http.connection import MAX_HEAD_BYTES
from volery.router.api.http.generation.messages import MAX_TOOLS
from volery.router.api.http.responses.bodies import MAX_INPUT_ITEMS
from volery.router.core import MAX_SALT_CHARACTERS
from volery.router.limits.sizes import MAX_OBJECTS, MAX_REQUEST_BYTES, MAX_VALUES
from volery.router.prompts import MAX_PROMPT_CHARACTERS, MAX_TOKENIZED
from volery.router.streams import MAX_UNREAD

SERVED = "^$"
ONE_TOKEN = {"prompt": "hi", "max_tokens": 1}
_HI = [{"role": "user", "content": "hi"}]
_OVERFLOW = f"maximum context length is {CONTEXT}"
_ROOM = 32  # for the rest of a request, where a limit counts all of it
_TOP = sampling.MAX_TOP_LOGPROBS


class Case(NamedTuple):
    name: str
    send: Callable[[], str]
    expected: str  # a regular expression for what `send` returns


def _around(
    name: str, send: Callable[[int], str], most: int, past: str, within: str = SERVED, room: int = 0
) -> Iterator[Case]:
    yield Case(f"{name}: {most - room:,}", partial(send, most - room), within)
    yield Case(f"{name}: {most + 1:,}", partial(send, most + 1), past)


def request_cases(client: RawClient) -> Iterator[Case]:
    kinds = _sizes, _prompts, _translated, _parameters, _grammars, _replies, _pipelines
    return chain.from_iterable(kind(client) for kind in kinds)


def _sizes(client: RawClient) -> Iterator[Case]:
    def unknown_key(entry: object) -> Callable[[int], str]:
        return lambda count: client.post(COMPLETIONS, ONE_TOKEN | {"x": [entry] * count})

    def padded(size: int) -> str:
        text = b'{"prompt": "hi", "max_tokens": 1, "x": "%b"}' % (b"\\u00e9" * (size // 6 - 8))
        return client.post(COMPLETIONS, text.ljust(size))

    def fields(count: int) -> str:
        one_token = pb.GenerateRequest(text="hi", params={"max_tokens": 1}).SerializeToString()
        return client.call("Generate", [b"\x12\x00" * count + one_token])

    def keys(count: int) -> str:
        return client.post(COMPLETIONS, ONE_TOKEN | {"x": dict.fromkeys(map(str, range(count)))})

    def header(size: int) -> str:
        return client.post(COMPLETIONS, ONE_TOKEN, x="x" * size)

    def text(size: int) -> str:
        return client.generate(text="a" * size)

    def ids(count: int) -> str:
        return client.generate(token_ids={"ids": [300] * count})

    values, objects = f"{MAX_VALUES:,} values", f"{MAX_OBJECTS:,} strings"
    yield from _around("HTTP bytes of escapes", padded, MAX_REQUEST_BYTES, "over 32 MiB")
    yield from _around("HTTP numbers", unknown_key(0.125), MAX_VALUES, values, room=_ROOM)
    yield from _around("HTTP empty objects", unknown_key({}), MAX_OBJECTS, objects, room=_ROOM)
    yield from _around("HTTP keys", keys, MAX_OBJECTS, objects, room=_ROOM)
    yield from _around("HTTP header bytes", header, MAX_HEAD_BYTES, "over 64 KiB", room=512)
    most = MAX_REQUEST_BYTES
    yield from _around("gRPC bytes", text, most, str(most), _OVERFLOW, _ROOM)
    yield from _around("gRPC numbers", ids, MAX_VALUES, values, _OVERFLOW, _ROOM)
    yield from _around("gRPC fields", fields, MAX_OBJECTS, objects, room=_ROOM)


def _prompts(client: RawClient) -> Iterator[Case]:
    def chat(**more: object) -> str:
        return client.post(CHAT, {"messages": _HI, "max_tokens": 1} | more)

    def messages(count: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": ""}] * count

    def tools(count: int) -> str:
        schema = {"properties": {f"p{i}": {"type": "string"} for i in range(12)}}
        functions = ({"name": f"f{i}", "parameters": schema} for i in range(count))
        listed = [{"type": "function", "function": x} for x in functions]
        return chat(tools=listed, tool_choice="required")

    def tokenize(text: str) -> Callable[[int], str]:
        return lambda count: client.post(
            "/tokenize", {"prompt": text * count, "return_token_strs": True}
        )

    tokens, characters = f"{MAX_TOKENIZED:,} tokens", f"{MAX_PROMPT_CHARACTERS:,} characters"
    most: int
    send: Callable[[int], str]
    for name, most, past, send in [
        (
            "HTTP prompt tokens",
            CONTEXT - 1,
            _OVERFLOW,
            lambda n: client.post(COMPLETIONS, ONE_TOKEN | {"prompt": [7] * n}),
        ),
        (
            "gRPC prompt tokens",
            CONTEXT - 1,
            _OVERFLOW,
            lambda n: client.generate(token_ids={"ids": [8] * n}),
        ),
        ("HTTP messages", MAX_MESSAGES, str(MAX_MESSAGES), lambda n: chat(messages=messages(n))),
        (
            "gRPC messages",
            MAX_MESSAGES,
            str(MAX_MESSAGES),
            lambda n: client.generate(chat={"messages": messages(n)}),
        ),
        ("HTTP tools", MAX_TOOLS, str(MAX_TOOLS), tools),
        (
            "HTTP prompts",
            MAX_BATCH,
            str(MAX_BATCH),
            lambda n: client.post(COMPLETIONS, ONE_TOKEN | {"prompt": ["a b c"] * n}),
        ),
        (
            "HTTP ids to spell",
            MAX_TOKENIZED,
            str(MAX_TOKENIZED),
            lambda n: client.post("/detokenize", {"tokens": [999] * n}),
        ),
    ]:
        yield from _around(name, send, most, past)
    yield from _around("HTTP tokens to count", tokenize(" a"), MAX_TOKENIZED, tokens, room=_ROOM)
    yield from _around("HTTP characters", tokenize("鹦"), MAX_PROMPT_CHARACTERS, characters, tokens)
    yield from _around(
        "HTTP template values",
        lambda count: chat(chat_template_kwargs={"note": [0] * count}),
        MAX_TEMPLATE_VALUES,
        f"{MAX_TEMPLATE_VALUES:,} values",
        _OVERFLOW,
        _ROOM,
    )


def _translated(client: RawClient) -> Iterator[Case]:
    """The APIs that are translated into chat, and a prompt that is cut to fit."""

    def items(count: int) -> str:
        thoughts = [{"type": "reasoning"}] * (count - 1)
        return client.post("/v1/responses", {"input": _HI + thoughts, "max_output_tokens": 1})

    def results(count: int) -> str:
        blocks = [{"type": "tool_result", "tool_use_id": ""}] * count
        body = {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1}
        return client.post("/v1/messages", body)

    def truncated(count: int) -> str:
        return client.post(
            COMPLETIONS, ONE_TOKEN | {"prompt": " a" * count, "truncate_prompt_tokens": 9}
        )

    yield from _around("HTTP items", items, MAX_INPUT_ITEMS, str(MAX_INPUT_ITEMS))
    yield from _around("HTTP tools' results", results, MAX_MESSAGES, str(MAX_MESSAGES))
    yield Case(f"HTTP tokens to cut: {MAX_TOKENIZED:,}", partial(truncated, MAX_TOKENIZED), SERVED)


def _on_both_apis(
    client: RawClient,
    name: str,
    params: Callable[[int], Any],
    most: int,
    past: str,
    within: str = SERVED,
) -> Iterator[Case]:
    """`params` has gRPC's names."""

    def over_http(size: int) -> str:
        renamed = {"json_schema": "guided_json", "regex": "guided_regex", "choice": "guided_choice"}
        body = {renamed.get(key, key): value for key, value in params(size).items()}
        return client.post(
            COMPLETIONS, orjson.dumps(ONE_TOKEN | body, option=orjson.OPT_NON_STR_KEYS)
        )

    yield from _around(f"HTTP {name}", over_http, most, past, within)
    yield from _around(
        f"gRPC {name}", lambda n: client.generate(params=params(n)), most, past, within
    )


def _parameters(client: RawClient) -> Iterator[Case]:
    """Each is as costly as the most choices make it."""
    wide = {"n": sampling.MAX_CHOICES, "max_tokens": 4}
    stops, length = sampling.MAX_STOP_STRINGS, sampling.MAX_STOP_CHARACTERS
    words = sampling.MAX_BAD_WORDS
    params: Callable[[int], Any]
    for name, most, params in [
        ("n", sampling.MAX_CHOICES, lambda n: wide | {"n": n}),
        ("top logprobs", _TOP, lambda n: wide | {"logprobs": n}),
        ("stop strings", stops, lambda n: wide | {"stop": [f"{i:a>{length}}" for i in range(n)]}),
        ("stop characters", length, lambda n: wide | {"stop": ["é" * n] * stops}),
        ("bad words", words, lambda n: wide | {"bad_words": [f"{i:a>16}" for i in range(n)]}),
        ("stop ids", sampling.MAX_LISTED_IDS, lambda n: wide | {"stop_token_ids": [9] * n}),
        (
            "biases",
            sampling.MAX_LISTED_IDS,
            lambda n: wide | {"logit_bias": {i % CONTEXT: 1 for i in range(n)}},
        ),
    ]:
        yield from _on_both_apis(client, name, params, most, f"{most}|{most:,}")
    send: Callable[[int], str]
    for name, most, send in [
        (
            "HTTP salt",
            MAX_SALT_CHARACTERS,
            lambda n: client.post(COMPLETIONS, ONE_TOKEN | {"cache_salt": "é" * n}),
        ),
        ("gRPC salt", MAX_SALT_CHARACTERS, lambda n: client.generate(cache_salt="é" * n)),
        (
            "HTTP id",
            MAX_LABEL_CHARACTERS,
            lambda n: client.post(COMPLETIONS, ONE_TOKEN, x_request_id="a" * n),
        ),
        ("gRPC key", MAX_LABEL_CHARACTERS, lambda n: client.generate(idempotency_key="é" * n)),
    ]:
        yield from _around(name, send, most, f"over {most} characters")


def _grammars(client: RawClient) -> Iterator[Case]:
    def schema(make: Callable[[int], object]) -> Callable[[int], dict[str, Any]]:
        return lambda size: {"json_schema": orjson.dumps(make(size)).decode().ljust(size)}

    def references(size: int) -> object:
        count = size // 36
        links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(count)}
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "null"}}}

    def properties(size: int) -> object:
        return {"properties": {f"p{i}": {} for i in range(size // 13)}}

    def nested(depth: int) -> object:
        return {"items": nested(depth - 1)} if depth > 1 else {}

    most, past = MAX_SCHEMA_CHARACTERS, f"{MAX_SCHEMA_CHARACTERS:,} characters"
    judged = f"{SERVED}|to compile|cannot be enforced"  # by its trial
    params: Callable[[int], dict[str, Any]]
    for name, params in [
        ("characters of references", schema(references)),
        ("characters of properties", schema(properties)),
        ("characters of a regex", lambda size: {"regex": ("(a|b?){9}" * (size // 9)).ljust(size)}),
        ("characters of choices", lambda size: {"choice": ["a"] * (size // 2) + [""] * (size % 2)}),
    ]:
        yield from _on_both_apis(client, name, params, most, past, judged)
    deep = f"{MAX_SCHEMA_DEPTH} deep"
    yield from _on_both_apis(client, "schema depth", schema(nested), MAX_SCHEMA_DEPTH, deep)


def _replies(client: RawClient) -> Iterator[Case]:
    choices = sampling.MAX_CHOICES

    def unread(tokens: int) -> dict[str, Any]:
        return {"n": choices, "logprobs": _TOP, "max_tokens": tokens, "ignore_eos": True}

    def echo(tokens: int) -> str:
        body = {"prompt": [300] * tokens, "echo": True, "logprobs": _TOP, "n": choices}
        return client.post(COMPLETIONS, ONE_TOKEN | body)

    # A choice's last token is not counted.
    most, past = MAX_UNREAD // (choices * (1 + _TOP)), f"{MAX_UNREAD:,} tokens"
    yield from _on_both_apis(client, "tokens with all logprobs", unread, most, past)
    yield Case("HTTP echoes of 2,000 tokens", partial(echo, 2000), SERVED)
    yield Case("HTTP echoes of 8,000 tokens", partial(echo, 8000), "over 256 MiB")


def _pipelines(client: RawClient) -> Iterator[Case]:
    def inputs(count: int) -> dict[str, Any]:
        return {"query": "hi", "exclude": [f"{i:a>15000}" for i in range(count)]}

    def run(count: int) -> str:
        values = {name: value_to_proto(x) for name, x in inputs(count).items()}
        return client.call(
            "Run", [pb.RunRequest(pipeline="search", inputs=values).SerializeToString()]
        )

    def catalogue(line: bytes) -> Callable[[int], str]:
        def send(size: int) -> str:
            first = pb.ReplaceCatalogueRequest(pipeline="search", file_name="a.txt", size=size)
            piece = pb.ReplaceCatalogueRequest(content=line * ((1 << 20) // len(line)))
            pieces = repeat(piece.SerializeToString(), size >> 20)
            return client.call("ReplaceCatalogue", chain([first.SerializeToString()], pieces), -1)

        return send

    send: Callable[[int], str]
    for name, most, send in [
        (
            "HTTP list entries",
            MAX_ITEMS,
            lambda n: client.post("/v1/pipelines/search", {"inputs": inputs(n)}),
        ),
        ("gRPC list entries", MAX_ITEMS, run),
        (
            "HTTP documents",
            MAX_BATCH,
            lambda n: client.post("/v1/rerank", {"query": "a", "documents": ["a b c " * 9] * n}),
        ),
        (
            "HTTP inputs",
            MAX_BATCH,
            lambda n: client.post("/v1/embeddings", {"input": ["a b c"] * n}),
        ),
    ]:
        yield from _around(name, send, most, str(most))
    yield from _around(
        "gRPC catalogue bytes", catalogue(b"a\n"), MAX_UPLOAD_BYTES, "512 MiB", "free memory"
    )
    yield Case(
        "gRPC catalogue of 16 MiB", partial(catalogue(b"owl".ljust(1023) + b"\n"), 16 << 20), SERVED
    )
