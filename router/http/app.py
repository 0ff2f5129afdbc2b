"""The routes."""

import time
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from volery.protos.errors import InvalidRequest, NotFound
from volery.protos.sampling import check_token_ids
from volery.router.accounts.tab import Offer
from volery.router.core import Router
from volery.router.http import bodies, pipelines
from volery.router.http.chat import ChatWriter, chat_of
from volery.router.http.completions import CompletionWriter
from volery.router.http.transport import (
    Answer,
    GuardedRoute,
    Json,
    api_key,
    error_response,
    json_response,
)

_ERRORS: dict[int | str, Json] = {"4XX": {"description": "An error, in OpenAI's shape"}}


def build_app(router: Router) -> FastAPI:
    app = FastAPI(title="Volery", version=version("volery"), redoc_url=None)
    app.state.bank = router.bank
    app.add_exception_handler(HTTPException, lambda _, error: error_response(error))
    api, started = APIRouter(route_class=GuardedRoute, responses=_ERRORS), int(time.time())

    @api.post("/v1/chat/completions")
    async def chat(body: bodies.ChatBody, request: Request) -> Response:
        return ChatWriter(router, body).answer(_offer(body, request))

    @api.post("/v1/completions")
    async def completions(body: bodies.CompletionBody, request: Request) -> Response:
        return CompletionWriter(router, body).answer(_offer(body, request))

    @api.post("/v1/rerank")
    @api.post("/v2/rerank", include_in_schema=False)
    @api.post("/rerank", include_in_schema=False)
    async def rerank(body: bodies.RerankBody, request: Request) -> Response:
        return Answer.whole(lambda: pipelines.rerank(router, body, _offer(body, request)))

    @api.post("/v1/embeddings")
    async def embeddings(body: bodies.EmbeddingBody, request: Request) -> Response:
        return Answer.whole(lambda: pipelines.embed(router, body, _offer(body, request)))

    @api.post("/v1/pipelines/{name}")
    async def run_pipeline(name: str, body: bodies.PipelineBody, request: Request) -> Response:
        offer = _offer(body, request)
        return Answer.whole(lambda: pipelines.run_pipeline(router, name, body.inputs, offer))

    async def cards() -> dict[str, Json]:
        card = {"object": "model", "created": started, "owned_by": "volery"}
        found = {name: card | {"id": name} for name in (router.model, *router.pipelines)}
        if router.fleet.links:
            found[router.model]["max_model_len"] = (await router.fleet.limits()).max_length or None
        return found

    @api.get("/v1/models")
    async def models() -> Response:
        """The served model, and then the pipelines."""
        return json_response({"object": "list", "data": list((await cards()).values())})

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not (card := (await cards()).get(name)):
            raise NotFound(f"model: none is called {name[:100]!r}")
        return json_response(card)

    @api.post("/tokenize")
    async def tokenize(body: bodies.TokenizeBody, request: Request) -> Response:
        """The ids that a completion's `prompt`, or a chat's `messages`, would be given."""
        router.check_model(body.model)
        if (body.prompt is None) != bool(body.messages):
            raise InvalidRequest("prompt", "give either a prompt or messages")
        if (
            body.messages
            and body.add_special_tokens
            and "add_special_tokens" in body.model_fields_set
        ):
            raise InvalidRequest("add_special_tokens", "a chat's template adds its own")
        prompt = chat_of(body, router.encoder.call_format) if body.prompt is None else body.prompt
        ids = await router.tokenise(
            prompt, router.tenant(api_key(request)), body.add_special_tokens
        )
        reply: Json = {
            "count": len(ids),
            "max_model_len": (await router.fleet.limits()).max_length,
            "tokens": ids,
        }
        if body.return_token_strs:
            reply["token_strs"] = [router.encoder.spelling(x).decode(errors="replace") for x in ids]
        return json_response(reply)

    @api.post("/detokenize")
    async def detokenize(body: bodies.DetokenizeBody) -> Response:
        router.check_model(body.model)
        check_token_ids("tokens", body.tokens, (await router.fleet.limits()).vocab_size)
        return json_response({"prompt": router.encoder.decode(body.tokens)})

    @app.get("/health", responses={503: {"description": "No worker is ready"}})
    async def health() -> Response:
        """200 while at least one worker is linked. It needs no key."""
        ready = bool(router.fleet.links)
        return json_response({"ready": ready}, 200 if ready else 503)

    app.include_router(api)
    schema = app.openapi()  # kept, so that the page offers a field for the key
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{}, {"key": []}]
    return app


def _offer(body: bodies.Call | bodies.PipelineBody, request: Request) -> Offer:
    """A bid or a value in the body overrides both headers."""
    headers, amounts = request.headers, [body.bid, body.value]
    if amounts == [None, None]:
        amounts = [_amount(request, name) for name in ("X-Volery-Bid", "X-Volery-Value")]
    labels = headers.get("x-request-id", ""), headers.get("idempotency-key", "")
    return Offer(api_key(request), amounts[0], amounts[1], *labels)


def _amount(request: Request, header: str) -> float | None:
    try:
        return float(request.headers[header]) if header in request.headers else None
    except ValueError:
        raise InvalidRequest(header, "must be a number") from None
