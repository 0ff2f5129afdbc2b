"""/tokenize, /detokenize, and the count of a conversation's tokens."""

from collections.abc import Callable

import orjson

from volery.common.text.chats import Chat
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.sampling import check_token_ids
from volery.router.api.http.answers import Parts
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.bodies import ChatBody, DetokenizeBody, TokenizeBody
from volery.router.api.http.generation.conversation import chat_of
from volery.router.core import Router
from volery.router.limits.sizes import MAX_REQUEST_BYTES
from volery.router.prompts import MAX_TOKENIZED, roomy
from volery.router.served_model import ServedModel

_BYTES_PER_TOKEN = 32  # for Offload: a token costs about as much to spell as so many do to parse


async def tokenize(router: Router, body: TokenizeBody, tenant: str, size: int) -> Parts:
    model = router.models.find(body.model)
    if (body.prompt is None) != bool(body.messages):
        raise InvalidRequest("prompt", "give either a prompt or messages")
    if body.messages and body.add_special_tokens and "add_special_tokens" in body.model_fields_set:
        raise InvalidRequest("add_special_tokens", "a chat's template adds its own")
    encoder, offload, limits = model.encoder, router.buffers.offload, await model.limits()
    prompt = await offload.run(
        size, lambda: chat_of(body, encoder.template) if body.prompt is None else body.prompt
    )
    ids = await _ids(router, model, prompt, tenant, body.add_special_tokens)

    def reply() -> Parts:
        fields: Json = {"count": len(ids), "max_model_len": limits.max_length, "tokens": ids}
        if body.return_token_strs:
            fields["token_strs"] = [encoder.spelling(x).decode(errors="replace") for x in ids]
        return [orjson.dumps(fields)]

    return await offload.run(_BYTES_PER_TOKEN * len(ids), reply)


async def count_tokens(
    router: Router, translate: Callable[[], ChatBody], tenant: str, size: int
) -> int:
    """`size` is about how many bytes there are to translate."""
    body = await (offload := router.buffers.offload).run(size, translate)
    model = router.models.find(body.model)
    chat = await offload.run(size, lambda: chat_of(body, model.encoder.template))
    return len(await _ids(router, model, chat, tenant, add_special_tokens=False))


async def _ids(
    router: Router, model: ServedModel, prompt: str | Chat, tenant: str, add_special_tokens: bool
) -> list[int]:
    """Callers count the tokens of texts that do not fit, to know how much to cut."""
    limits = roomy(await model.limits())
    too_many = InvalidRequest("prompt", f"has over {MAX_TOKENIZED:,} tokens")
    try:
        ids = await router.tokenise(model, prompt, limits, tenant, add_special_tokens)
    except InvalidRequest as error:
        raise too_many if error.is_overflow else error from None
    if len(ids) > MAX_TOKENIZED:
        raise too_many
    return ids


async def detokenize(router: Router, body: DetokenizeBody) -> Parts:
    model = router.models.find(body.model)
    encoder, limits = model.encoder, await model.limits()

    def reply() -> Parts:
        check_token_ids("tokens", body.tokens, limits.vocab_size)
        if sum(len(encoder.spelling(x)) for x in body.tokens) > MAX_REQUEST_BYTES:
            raise InvalidRequest("tokens", f"spell over {MAX_REQUEST_BYTES >> 20} MiB of text")
        return [orjson.dumps({"prompt": encoder.decode(body.tokens)})]

    return await router.buffers.offload.run(_BYTES_PER_TOKEN * len(body.tokens), reply)
