"""/v1/rerank, /v1/embeddings and /v1/pipelines/NAME.

Any pipeline of the right shape serves the first two. A list that is past its bounds goes in parts.
"""

import asyncio
import base64
import re
import secrets
import struct
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from volery.protos.api.errors import InvalidRequest, NotFound
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.schema import Template
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.accounts.billing import Batch, Caller
from volery.router.api.http.answers import Parts, check_reply_size, json_parts
from volery.router.api.http.batches import merged
from volery.router.api.http.bodies import EmbeddingBody, PipelineBody, RerankBody
from volery.router.api.http.errors import Json
from volery.router.api.http.generation import as_batch, charges_json
from volery.router.core import Router
from volery.router.served_model import ServedModel


class _Shape(NamedTuple):
    setting: str  # that adds the built-in pipeline
    singles: tuple[str, ...]  # inputs
    entries: str  # the input that is a list
    output: str  # with a result for each of those

    def fits(self, spec: PipelineSpec) -> bool:
        if (
            not {*self.singles, self.entries} <= spec.inputs.keys()
            or self.output not in spec.outputs
        ):
            return False
        axis = spec.types[self.entries].axis
        return bool(axis) and spec.types[spec.outputs[self.output]].axis == axis


class _Batched(NamedTuple):
    shape: _Shape
    model: str
    entries: list[Any]
    others: Json  # the single inputs
    size: int  # of the body


_RERANK = _Shape("reranker", ("query",), "documents", "scores")
_EMBED = _Shape("embedder", (), "input", "embeddings")


async def rerank(router: Router, body: RerankBody, caller: Caller, size: int) -> Parts:
    texts = [x if isinstance(x, str) else x.text for x in body.documents]
    others = body.model_dump(include={"query", "instruction"}, exclude_none=True)
    scores = [0.0] * len(texts)

    def result(index: int, score: float) -> Json:
        scores[index] = score
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": score} | document

    call = _Batched(_RERANK, body.model, texts, others, size)
    results, fields = await _run_in_parts(router, call, caller, result)
    best = sorted(range(len(texts)), key=lambda i: -scores[i])[: body.top_n or None]
    fields = {"id": f"rerank-{secrets.token_hex(12)}"} | fields
    return json_parts(fields, "results", [results[i] for i in best])


async def embed(router: Router, body: EmbeddingBody, caller: Caller, size: int) -> Parts:
    if not all(inputs := as_batch("input", body.input)):
        raise InvalidRequest("input", "is empty, or has an empty entry")

    def result(index: int, vector: Any) -> Json:
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {"object": "embedding", "index": index, "embedding": vector}

    call = _Batched(_EMBED, body.model, inputs, {}, size)
    data, fields = await _run_in_parts(router, call, caller, result)
    return json_parts({"object": "list"} | fields, "data", data)


async def run_pipeline(
    router: Router, name: str, body: PipelineBody, caller: Caller, size: int
) -> Parts:
    if misplaced := router.model().pipeline(name).inputs.keys() & (body.model_extra or {}).keys():
        raise InvalidRequest(min(misplaced), "belongs inside `inputs`")
    result = await router.run(name, body.inputs, caller, size)
    return [orjson.dumps({"outputs": dict(result), **vars(result)})]


async def _run_in_parts(
    router: Router, call: _Batched, caller: Caller, write: Callable[[int, Any], Json]
) -> tuple[list[bytes], Json]:
    """What `write` makes of each entry's index and output, as JSON; and the other fields."""
    spec, shape = _choose(router.model(), call.shape, call.model), call.shape
    parts = await router.buffers.offload.run(call.size, lambda: list(_parts(spec, call)))
    starts = [0, *accumulate(map(len, parts))]
    written, tokens, reply_bytes = [b""] * len(call.entries), 0, 0

    async def run_part(
        number: int, own: Caller
    ) -> AsyncGenerator[tuple[int, PipelineResult], None]:
        inputs, start = call.others | {shape.entries: parts[number]}, starts[number]
        try:
            yield start, await router.run(spec.name, inputs, own, call.size)
        except InvalidRequest as error:
            field = re.sub(r"(?<=\[)\d+", lambda index: str(start + int(index[0])), error.field)
            raise InvalidRequest(field, error.problem) from None

    with Batch(len(parts), pays_at_end=True) as batch:
        async with aclosing(merged(router, caller, batch, run_part)) as results:
            async for start, result in results:
                for index, output in enumerate(result[shape.output], start):
                    written[index] = orjson.dumps(write(index, output))
                    check_reply_size(reply_bytes := reply_bytes + len(written[index]))
                tokens += result.tokens
                await asyncio.sleep(0)
        charges = charges_json(await batch.settle())
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return written, {"model": call.model or spec.name, "usage": usage} | charges


def _choose(served: ServedModel, shape: _Shape, model: str) -> PipelineSpec:
    """`model` is a pipeline's name, or that of a model in it. With none, the first that fits."""
    fitting = [spec for spec in served.pipelines.values() if shape.fits(spec)]
    using = [x for x in fitting if model in ["", *(name or served.name for name in x.models())]]
    if found := [spec for spec in fitting if spec.name == model] or using:
        return found[0]
    names = ", ".join(spec.name for spec in fitting) or f"none; serve with --{shape.setting} MODEL"
    raise NotFound(f"model: no {shape.setting} is called {model[:100]!r}; the cluster has {names}")


def _parts(spec: PipelineSpec, call: _Batched) -> Iterator[list[Any]]:
    """The router does not tokenise these, so it goes by the most tokens that each could have."""
    limited = [x for x in spec.nodes.values() if isinstance(x, Template) and x.max_total_tokens]
    defaults = sum(_most_tokens(x.default) for x in spec.inputs.values() if type(x.default) is str)
    shared = sum(map(_most_tokens, call.others.values()))
    fixed = [shared + defaults + sum(map(_most_tokens, node.text)) for node in limited]
    part: list[Any] = []
    used = 0.0  # the share of the tightest bound
    for entry in call.entries:
        share = max(
            (
                min(extra + _most_tokens(entry), node.max_tokens) / (node.max_total_tokens or 1)
                for node, extra in zip(limited, fixed, strict=True)
            ),
            default=0,
        )
        if part and (used + share > 1 or len(part) == spec.types[call.shape.entries].bound):
            yield part
            part, used = [], 0
        part.append(entry)
        used += share
    yield part


def _most_tokens(text: Text) -> int:
    return 2 + len(text.encode() if isinstance(text, str) else text)  # with BOS and EOS
