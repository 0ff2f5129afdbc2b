"""Cohere's and text-embeddings-inference's /rerank, and vLLM's /score and /classify."""

import math
import secrets
import time
from collections.abc import Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import orjson

from volery.protos.api.errors import InvalidRequest
from volery.protos.pipeline.schema import Template
from volery.router.accounts.billing import Caller
from volery.router.api.http.answers import Parts, json_list, json_parts
from volery.router.api.http.bodies import MAX_BATCH
from volery.router.api.http.errors import Json
from volery.router.api.http.pipelines.bodies import ClassifyBody, RerankBody, ScoreBody
from volery.router.api.http.pipelines.embeddings import EMBEDDER
from volery.router.api.http.pipelines.parts import Call, Shape, Written, as_inputs
from volery.router.core import Router

_RERANKER = Shape("reranker", ("query",), "documents", ("scores",))
_CLASSIFIER = Shape("classifier", (), "input", ("labels", "probabilities"))
_BYTES_PER_TOKEN = 3  # of a chunk: few tokenizers average less, in any script
_MAX_CHUNKS = 4 * MAX_BATCH  # of all documents


async def rerank(router: Router, body: RerankBody, caller: Caller, size: int) -> Parts:
    key, given = _either(body, "documents", "texts")
    call = Call(router, caller, size, _RERANKER, body.model)
    call.set_truncation(body)
    call.set("instruction", body.instruction)
    call.set("truncate_value_to", body.max_tokens_per_doc, "max_tokens_per_doc")
    is_raw = body.raw_scores or not body.use_activation
    output = _output(call, "log_odds", "raw_scores") if is_raw else "scores"
    as_probability = key == "texts" and not is_raw and call.shape.gives(call.spec, "log_odds")
    chunks = await router.buffers.offload.run(size, partial(_chunks, call, body, given))
    scores = [-math.inf] * len(given)

    def take(number: int, outputs: Mapping[str, Any]) -> None:
        score = _sigmoid(outputs["log_odds"]) if as_probability else outputs[output]
        scores[chunks[number][0]] = max(scores[chunks[number][0]], score)

    def result(i: int) -> Json:
        if key == "texts":
            return {"index": i, "score": scores[i]} | (
                {"text": given[i]} if body.return_text else {}
            )
        document = {"text": given[i]} if isinstance(given[i], str) else given[i]
        returned = {"document": document} if body.return_documents else {}
        return {"index": i, "relevance_score": scores[i]} | returned

    group = {"query": body.query}, [text for _, text in chunks]
    fields = await call.run([group], take, lambda number: f"{key}[{chunks[number][0]}]")
    best = sorted(range(len(given)), key=lambda i: -scores[i])[: body.top_n or None]
    results = await router.buffers.offload.run(
        size, lambda: [orjson.dumps(result(i)) for i in best]
    )
    if key == "texts":
        return json_list(results)
    meta = {"tokens": {"input_tokens": fields["usage"]["prompt_tokens"]}}
    return json_parts({"id": _new_id("rerank"), **fields, "meta": meta}, "results", results)


async def score(router: Router, body: ScoreBody, caller: Caller, size: int) -> Parts:
    """A reranker's scores, or else the cosines of an embedder's vectors."""
    (first, queries), (second, texts) = (
        (key, as_inputs(key, given))
        for key, given in (_either(body, "text_1", "queries"), _either(body, "text_2", "documents"))
    )
    if len(queries) not in (1, len(texts)):
        raise InvalidRequest(first, f"must be one text, or one for each of {second}")
    models = router.models
    embeds = not _RERANKER.find(models, body.model) and EMBEDDER.find(models, body.model)
    call = Call(router, caller, size, EMBEDDER if embeds else _RERANKER, body.model)
    call.set_truncation(body)
    call.set("instruction", body.instruction)
    found: dict[int, Any] = {}
    if embeds:
        labels = [
            f"{x}[{i}]" for x, y in ((first, queries), (second, texts)) for i in range(len(y))
        ]

        def keep(number: int, outputs: Mapping[str, Any]) -> None:
            vector = np.array(outputs["embeddings"])
            found[number] = vector / max(float(np.linalg.norm(vector)), 1e-12)

        fields = await call.run([({}, queries + texts)], keep, labels.__getitem__)
        count = len(queries)
        scores = [float(found[i % count] @ found[count + i]) for i in range(len(texts))]
    else:
        output = "scores" if body.use_activation else _output(call, "log_odds", "use_activation")
        pairs = groupby(range(len(texts)), lambda i: queries[i % len(queries)])
        groups = [({"query": query}, [texts[i] for i in own]) for query, own in pairs]
        fields = await call.run(groups, found.__setitem__, f"{second}[{{}}]".format)
        scores = [found[i][output] for i in range(len(texts))]
    data = [{"index": i, "object": "score", "score": x} for i, x in enumerate(scores)]
    return json_parts(_as_vllms("score", fields), "data", map(orjson.dumps, data))


async def classify(router: Router, body: ClassifyBody, caller: Caller, size: int) -> Parts:
    inputs, call = (
        as_inputs("input", body.input),
        Call(router, caller, size, _CLASSIFIER, body.model),
    )
    call.set_truncation(body)
    output = "probabilities" if body.use_activation else _output(call, "logits", "use_activation")
    written = Written(len(inputs))

    def take(index: int, outputs: Mapping[str, Any]) -> None:
        numbers = {"probs": outputs[output], "num_classes": len(outputs[output])}
        written.put(index, {"index": index, "label": outputs["labels"]} | numbers)

    fields = await call.run([({}, inputs)], take, "input[{}]".format)
    return json_parts(_as_vllms("classify", fields), "data", written.entries)


def _either(body: RerankBody | ScoreBody, key: str, other: str) -> tuple[str, Any]:
    given = [(x, getattr(body, x)) for x in (key, other) if getattr(body, x) is not None]
    if len(given) != 1:
        raise InvalidRequest(key, f"give either this or {other}")
    return given[0]


def _output(call: Call, name: str, key: str) -> str:
    if not call.shape.gives(call.spec, name):
        raise InvalidRequest(key, f"the pipeline {call.spec.name} has no output {name}")
    return name


def _chunks(call: Call, body: RerankBody, documents: list[Any]) -> list[tuple[int, str]]:
    """Each with its document's number. A document's last chunk has all that is left of it."""
    bounds = [x.max_tokens for x in call.spec.nodes.values() if isinstance(x, Template)]
    room = _BYTES_PER_TOKEN * min(bounds, default=0)
    room = max(room - len(body.query.encode()), room // 2, 16)
    chunks = []
    for number, document in enumerate(documents):
        text, start = _text_of(document, body.rank_fields, f"documents[{number}]"), 0
        for _ in range(body.max_chunks_per_doc - 1):
            chunk = text[start : start + room].encode()[:room].decode(errors="ignore")
            if start + len(chunk) == len(text):
                break
            if (space := chunk.rfind(" ")) > len(chunk) // 2:
                chunk = chunk[:space]
            chunks.append((number, chunk))
            start += len(chunk)
        chunks.append((number, text[start:]))
        if len(chunks) > _MAX_CHUNKS:
            raise InvalidRequest("max_chunks_per_doc", f"gives over {_MAX_CHUNKS:,} chunks in all")
    return chunks


def _text_of(document: str | Json, fields: list[str], label: str) -> str:
    if isinstance(document, str):
        return document
    try:
        orjson.dumps({"document": document})  # as the reply has it
    except orjson.JSONEncodeError:
        raise InvalidRequest(label, "is nested more than 250 deep") from None
    if fields not in ([], ["text"]):
        if not (present := [x for x in dict.fromkeys(fields) if document.get(x) is not None]):
            raise InvalidRequest(label, "has none of rank_fields")
        return "\n".join(f"{name}: {_as_text(document[name])}" for name in present)
    if document.get("image"):
        raise InvalidRequest(f"{label}.image", "is not supported")
    if not isinstance(document.get("text"), str):
        raise InvalidRequest(f"{label}.text", "must be text; rank_fields names other keys")
    return document["text"]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(min(-x, 700)))


def _as_vllms(kind: str, fields: Json) -> Json:
    return {"id": _new_id(kind), "object": "list", "created": int(time.time())} | fields


def _new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"
