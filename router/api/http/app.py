"""The routes."""

import time
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from volery.protos.api.errors import NotFound
from volery.router.api.http import bodies, tokens
from volery.router.api.http.adapters import adapter_routes
from volery.router.api.http.answers import Answer, json_response
from volery.router.api.http.chat import ChatWriter
from volery.router.api.http.completions import CompletionWriter
from volery.router.api.http.errors import Json, error_response
from volery.router.api.http.pipelines.routes import add_routes
from volery.router.api.http.routes import GuardedRoute, api_key, caller_of
from volery.router.core import Router

_ERRORS: dict[int | str, Json] = {"4XX": {"description": "An error, in OpenAI's shape"}}


def build_app(router: Router) -> FastAPI:
    app = FastAPI(title="Volery", version=version("volery"), redoc_url=None)
    app.state.router, offload = router, router.buffers.offload
    app.add_exception_handler(HTTPException, lambda _, error: error_response(error))
    api, started = APIRouter(route_class=GuardedRoute, responses=_ERRORS), int(time.time())

    @api.post("/v1/chat/completions")
    async def chat(body: bodies.ChatBody, request: Request) -> Response:
        writer = await offload.run(request.state.size, partial(ChatWriter, router, body))
        return writer.answer(caller_of(request, body))

    @api.post("/v1/completions")
    async def completions(body: bodies.CompletionBody, request: Request) -> Response:
        writer = await offload.run(request.state.size, partial(CompletionWriter, router, body))
        return writer.answer(caller_of(request, body))

    add_routes(api, router)

    async def cards() -> dict[str, Json]:
        card = {"object": "model", "created": started, "owned_by": "volery"}
        found: dict[str, Json] = {}
        for served in router.models:
            found[served.name] = card | {"id": served.name}
            if served.links:
                found[served.name]["max_model_len"] = (await served.limits()).max_length or None
        for name, named in router.models.adapters().items():
            found.setdefault(name, found[named.model] | {"id": name, "parent": named.model})
        for _, spec in router.models.pipelines():
            found.setdefault(spec.name, card | {"id": spec.name})
        return found

    @api.get("/v1/models")
    async def models() -> Response:
        """The models, their adapters, and then the pipelines."""
        return json_response({"object": "list", "data": list((await cards()).values())})

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not (card := (await cards()).get(name)):
            raise NotFound(f"model: none is called {name[:100]!r}")
        return json_response(card)

    @api.post("/tokenize")
    async def tokenize(body: bodies.TokenizeBody, request: Request) -> Response:
        """The ids that a completion's `prompt`, or a chat's `messages`, would be given."""
        tenant, size = router.tenant(api_key(request)), request.state.size
        return Answer.whole(partial(tokens.tokenize, router, body, tenant, size))

    @api.post("/detokenize")
    async def detokenize(body: bodies.DetokenizeBody) -> Response:
        return Answer.whole(partial(tokens.detokenize, router, body))

    @app.get("/health", responses={503: {"description": "No worker is ready"}})
    async def health() -> Response:
        """200 while some model has a worker, or starts one on demand. It needs no key."""
        ready = router.models.ready
        return json_response({"ready": ready}, 200 if ready else 503)

    app.include_router(api)
    app.include_router(adapter_routes(router))
    schema = app.openapi()  # kept, so that the page offers a field for the key
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{}, {"key": []}]
    return app
