"""Their paths."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from volery.router.api.http.answers import Answer
from volery.router.api.http.generation import bodies, tokens
from volery.router.api.http.generation.chat import ChatWriter
from volery.router.api.http.generation.completions import CompletionWriter
from volery.router.api.http.generation.writer import Writer
from volery.router.api.http.routes import api_key, caller_of
from volery.router.core import Router


async def answer(
    router: Router, request: Request, body: bodies.Generate, make: Callable[[], Writer]
) -> Response:
    writer = await router.buffers.offload.run(request.state.size, make)
    return writer.answer(caller_of(request, body, writer.id))


def add_routes(api: APIRouter, router: Router) -> None:
    @api.post("/v1/chat/completions")
    async def chat(body: bodies.ChatBody, request: Request) -> Response:
        return await answer(router, request, body, partial(ChatWriter, router, body))

    @api.post("/v1/completions")
    async def completions(body: bodies.CompletionBody, request: Request) -> Response:
        return await answer(router, request, body, partial(CompletionWriter, router, body))

    @api.post("/tokenize")
    async def tokenize(body: bodies.TokenizeBody, request: Request) -> Response:
        """The ids that a completion's `prompt`, or a chat's `messages`, would be given."""
        tenant, size = router.tenant(api_key(request)), request.state.size
        return Answer.whole(partial(tokens.tokenize, router, body, tenant, size))

    @api.post("/detokenize")
    async def detokenize(body: bodies.DetokenizeBody) -> Response:
        return Answer.whole(partial(tokens.detokenize, router, body))
