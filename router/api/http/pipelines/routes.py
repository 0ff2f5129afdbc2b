"""Their paths, and /v1/pipelines/NAME."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from volery.protos.api.errors import InvalidRequest
from volery.router.accounts.billing import Caller
from volery.router.api.http.answers import Answer, Parts
from volery.router.api.http.pipelines import bodies, embeddings, scores
from volery.router.api.http.routes import caller_of
from volery.router.core import Router


def add_routes(api: APIRouter, router: Router) -> None:
    def answer(work: Callable[..., Awaitable[Parts]], body: Any, request: Request) -> Response:
        caller = caller_of(request, body)
        return Answer.whole(partial(work, router, body, caller, request.state.size))

    @api.post("/v1/rerank")
    @api.post("/v2/rerank", include_in_schema=False)
    @api.post("/rerank", include_in_schema=False)
    async def rerank(body: bodies.RerankBody, request: Request) -> Response:
        return answer(scores.rerank, body, request)

    @api.post("/score")
    @api.post("/v1/score", include_in_schema=False)
    async def score(body: bodies.ScoreBody, request: Request) -> Response:
        return answer(scores.score, body, request)

    @api.post("/classify")
    async def classify(body: bodies.ClassifyBody, request: Request) -> Response:
        return answer(scores.classify, body, request)

    @api.post("/v1/embeddings", name="embeddings")
    async def embed_as_openai(body: bodies.EmbeddingBody, request: Request) -> Response:
        return answer(embeddings.embeddings, body, request)

    @api.post("/embed")
    async def embed(body: bodies.EmbedBody, request: Request) -> Response:
        return answer(embeddings.embed, body, request)

    @api.post("/v1/pipelines/{name}")
    async def run_pipeline(name: str, body: bodies.PipelineBody, request: Request) -> Response:
        return answer(partial(_run, name), body, request)


async def _run(
    name: str, router: Router, body: bodies.PipelineBody, caller: Caller, size: int
) -> Parts:
    model, spec = router.models.pipeline(name)
    if misplaced := spec.inputs.keys() & (body.model_extra or {}).keys():
        raise InvalidRequest(min(misplaced), "belongs inside `inputs`")
    result = await router.run(model, spec, body.inputs, caller, size)
    return [orjson.dumps({"outputs": dict(result), **vars(result)})]
