"""Its paths."""

from functools import partial

import orjson
from fastapi import APIRouter, Request, Response

from volery.router.api.http.answers import Answer, Parts
from volery.router.api.http.anthropic.bodies import MessagesBody
from volery.router.api.http.anthropic.translation import as_chat
from volery.router.api.http.anthropic.writer import MessageWriter
from volery.router.api.http.generation.blocks import renaming
from volery.router.api.http.generation.routes import answer
from volery.router.api.http.generation.tokens import count_tokens
from volery.router.api.http.routes import api_key
from volery.router.core import Router


def add_routes(api: APIRouter, router: Router) -> None:
    @api.post("/v1/messages")
    async def messages(body: MessagesBody, request: Request) -> Response:
        with renaming(MessageWriter.FIELD_NAMES):
            return await answer(router, request, body, lambda: MessageWriter(router, as_chat(body)))

    @api.post("/v1/messages/count_tokens")
    async def count_message_tokens(body: MessagesBody, request: Request) -> Response:
        tenant, size = router.tenant(api_key(request)), request.state.size

        async def count() -> Parts:
            with renaming(MessageWriter.FIELD_NAMES):
                tokens = await count_tokens(router, partial(as_chat, body), tenant, size)
            return [orjson.dumps({"input_tokens": tokens})]

        return Answer.whole(count)
