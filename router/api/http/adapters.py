"""vLLM's routes for loading and unloading LoRA adapters. They need the admin key."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from volery.router.api.http.bodies import Body
from volery.router.api.http.routes import GuardedRoute
from volery.router.core import Router


class UnloadBody(Body):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    model: str = ""  # its base, if that is not the cluster's first


class _AdminRoute(GuardedRoute):
    def admit(self, router: Router, key: str) -> str:
        router.bank.authenticate_admin(key)
        return ""


def adapter_routes(router: Router) -> APIRouter:
    api = APIRouter(route_class=_AdminRoute)

    @api.post("/v1/load_lora_adapter")
    async def load_adapter(body: LoadBody) -> Response:
        name = body.lora_name
        await router.models.load_adapter(name, body.lora_path, body.model, body.load_inplace)
        await router.peers.announce("models")
        return PlainTextResponse(f"loaded {name}")

    @api.post("/v1/unload_lora_adapter")
    async def unload_adapter(body: UnloadBody) -> Response:
        await router.models.unload_adapter(body.lora_name)
        await router.peers.announce("models")
        return PlainTextResponse(f"unloaded {body.lora_name}")

    return api
