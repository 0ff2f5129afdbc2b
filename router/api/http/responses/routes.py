"""Its paths."""

from functools import partial

import orjson
from fastapi import APIRouter, Request, Response

from volery.router.api.http.answers import Answer, Parts, json_response
from volery.router.api.http.generation.blocks import renaming
from volery.router.api.http.generation.routes import answer
from volery.router.api.http.generation.tokens import count_tokens
from volery.router.api.http.responses.bodies import ResponsesBody
from volery.router.api.http.responses.history import History
from volery.router.api.http.responses.translation import as_chat
from volery.router.api.http.responses.writer import ResponseWriter
from volery.router.api.http.routes import api_key
from volery.router.core import Router


def add_routes(api: APIRouter, router: Router) -> None:
    def history_of(request: Request) -> History:
        return History(router, router.tenant(api_key(request)), request.state.lifetime)

    @api.post("/v1/responses")
    async def responses(body: ResponsesBody, request: Request) -> Response:
        items = await (history := history_of(request)).conversation(body)
        request.state.size += history.size
        make = partial(ResponseWriter, router, body, items, history, request.state.size)
        with renaming(ResponseWriter.FIELD_NAMES):
            return await answer(router, request, body, make)

    @api.post("/v1/responses/input_tokens")
    async def count_input_tokens(body: ResponsesBody, request: Request) -> Response:
        items = await (history := history_of(request)).conversation(body)
        size = request.state.size + history.size

        async def count() -> Parts:
            with renaming(ResponseWriter.FIELD_NAMES):
                chat = partial(as_chat, body, items)
                tokens = await count_tokens(router, chat, history.tenant, size)
            return [orjson.dumps({"object": "response.input_tokens", "input_tokens": tokens})]

        return Answer.whole(count)

    @api.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        reply = await history_of(request).read(response_id, "id")
        return Response(reply, media_type="application/json")

    @api.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        await history_of(request).delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
