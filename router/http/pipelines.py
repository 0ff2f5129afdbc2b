"""/v1/rerank, /v1/embeddings and /v1/pipelines/NAME.

Any pipeline of the right shape serves the first two. A list that is past its bounds goes in parts.
"""

import base64
import re
import secrets
import struct
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NamedTuple

from volery.protos.errors import InvalidRequest, NotFound
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.schema import Template
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.accounts.tab import Offer
from volery.router.core import Router
from volery.router.http.batches import merged
from volery.router.http.bodies import EmbeddingBody, RerankBody
from volery.router.http.generation import as_batch, charges_json
from volery.router.http.transport import Json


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


_RERANK = _Shape("reranker", ("query",), "documents", "scores")
_EMBED = _Shape("embedder", (), "input", "embeddings")


async def rerank(router: Router, body: RerankBody, offer: Offer) -> Json:
    texts = [x if isinstance(x, str) else x.text for x in body.documents]
    others = body.model_dump(include={"query", "instruction"}, exclude_none=True)
    scores, reply = await _run_in_parts(router, _RERANK, body.model, texts, others, offer)
    results: list[Json] = [
        {"index": i, "relevance_score": scores[i]}
        | ({"document": {"text": texts[i]}} if body.return_documents else {})
        for i in sorted(range(len(texts)), key=lambda i: -scores[i])[: body.top_n or None]
    ]
    return {"id": f"rerank-{secrets.token_hex(12)}", "results": results} | reply


async def embed(router: Router, body: EmbeddingBody, offer: Offer) -> Json:
    if not all(inputs := as_batch("input", body.input)):
        raise InvalidRequest("input", "is empty, or has an empty entry")
    vectors, reply = await _run_in_parts(router, _EMBED, body.model, inputs, {}, offer)
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(x)}f", *x)).decode() for x in vectors]
    data = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)]
    return {"object": "list", "data": data} | reply


async def run_pipeline(router: Router, name: str, inputs: Json, offer: Offer) -> Json:
    result = await router.run(name, inputs, offer)
    return {"outputs": dict(result), **vars(result)}


async def _run_in_parts(
    router: Router, shape: _Shape, model: str, entries: list[Any], others: Json, offer: Offer
) -> tuple[list[Any], Json]:
    spec = _choose(router, shape, model)
    parts = list(_parts(spec, shape, entries, sum(map(_most_tokens, others.values()))))

    async def run_part(number: int, own: Offer) -> AsyncGenerator[tuple[int, PipelineResult], None]:
        try:
            yield number, await router.run(spec.name, others | {shape.entries: parts[number]}, own)
        except InvalidRequest as error:
            start = sum(map(len, parts[:number]))
            field = re.sub(r"(?<=\[)\d+", lambda index: str(start + int(index[0])), error.field)
            raise InvalidRequest(field, error.problem) from None

    done = {number: result async for number, result in merged(router, offer, len(parts), run_part)}
    results = [done[number] for number in range(len(parts))]
    tokens = sum(result.tokens for result in results)
    reply = {
        "model": model or spec.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    outputs = [x for result in results for x in result[shape.output]]
    return outputs, reply | charges_json([result.charge for result in results])


def _choose(router: Router, shape: _Shape, model: str) -> PipelineSpec:
    """`model` is a pipeline's name, or that of a model in it. With none, the first that fits."""
    fitting = [spec for spec in router.pipelines.values() if shape.fits(spec)]
    using = [x for x in fitting if model in ["", *(name or router.model for name in x.models())]]
    if found := [spec for spec in fitting if spec.name == model] or using:
        return found[0]
    names = ", ".join(spec.name for spec in fitting) or f"none; serve with --{shape.setting} MODEL"
    raise NotFound(f"model: no {shape.setting} is called {model[:100]!r}; the cluster has {names}")


def _parts(
    spec: PipelineSpec, shape: _Shape, entries: list[Any], shared: int
) -> Iterator[list[Any]]:
    """The router does not tokenise these, so it goes by the most tokens that each could have."""
    limited = [x for x in spec.nodes.values() if isinstance(x, Template) and x.max_total_tokens]
    defaults = sum(_most_tokens(x.default) for x in spec.inputs.values() if type(x.default) is str)
    fixed = [shared + defaults + sum(map(_most_tokens, node.text)) for node in limited]
    part: list[Any] = []
    used = 0.0  # the share of the tightest bound
    for entry in entries:
        share = max(
            (
                min(extra + _most_tokens(entry), node.max_tokens) / (node.max_total_tokens or 1)
                for node, extra in zip(limited, fixed, strict=True)
            ),
            default=0,
        )
        if part and (used + share > 1 or len(part) == spec.types[shape.entries].bound):
            yield part
            part, used = [], 0
        part.append(entry)
        used += share
    yield part


def _most_tokens(text: Text) -> int:
    return 2 + len(text.encode() if isinstance(text, str) else text)  # with BOS and EOS
