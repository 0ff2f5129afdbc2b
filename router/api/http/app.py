"""The routes."""

import time
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from starlette.exceptions import HTTPException

from volery.protos.api.errors import NotFound
from volery.router.api.http.adapters import adapter_routes
from volery.router.api.http.answers import json_response
from volery.router.api.http.anthropic import routes as anthropic
from volery.router.api.http.errors import Json, error_response
from volery.router.api.http.generation import routes as generation
from volery.router.api.http.pipelines import routes as pipelines
from volery.router.api.http.responses import routes as responses
from volery.router.api.http.routes import GuardedRoute
from volery.router.api.http.statements import statement_routes
from volery.router.core import Router

_ERRORS: dict[int | str, Json] = {"4XX": {"description": "An error, in OpenAI's shape"}}


def build_app(router: Router) -> FastAPI:
    app = FastAPI(title="Volery", version=version("volery"), redoc_url=None)
    app.state.router = router
    app.add_exception_handler(
        HTTPException, lambda request, error: error_response(error, request.scope["path"])
    )
    api, started = APIRouter(route_class=GuardedRoute, responses=_ERRORS), int(time.time())

    for routes in (generation, responses, anthropic, pipelines):
        routes.add_routes(api, router)

    async def cards() -> dict[str, Json]:
        card = {"object": "model", "created": started, "owned_by": "volery"}
        found: dict[str, Json] = {}
        for served in router.models:
            found[served.name] = card | {"id": served.name}
            if served.links:
                found[served.name]["max_model_len"] = (await served.limits()).max_length or None
            found |= {x: found[served.name] | {"id": x} for x in served.plan.aliases}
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

    @app.get("/version", name="version")
    async def release() -> Response:
        """Volery's own. It needs no key."""
        return json_response({"version": app.version})

    @app.get("/health", responses={503: {"description": "No worker is ready"}})
    async def health() -> Response:
        """200 while some model has a worker, or starts one on demand. It needs no key."""
        ready = router.models.ready
        return json_response({"ready": ready}, 200 if ready else 503)

    app.include_router(api)
    app.include_router(adapter_routes(router))
    app.include_router(statement_routes(router))
    schema = app.openapi()  # kept, so that the page offers a field for the key
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{}, {"key": []}]
    return app
