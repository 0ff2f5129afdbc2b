"""OpenAI's /v1/embeddings, and text-embeddings-inference's /embed."""

import base64
import struct
from collections.abc import Mapping
from typing import Any

from volery.protos.api.errors import InvalidRequest
from volery.router.accounts.billing import Caller
from volery.router.api.http.answers import Parts, json_list, json_parts
from volery.router.api.http.pipelines.bodies import EmbedBody, Embedding, EmbeddingBody
from volery.router.api.http.pipelines.parts import Call, Shape, Written, as_inputs
from volery.router.core import Router

EMBEDDER = Shape("embedder", (), "input", ("embeddings",))

_OF_TIKTOKEN = (
    ". Ids must be the model's own. LangChain's OpenAIEmbeddings sends tiktoken's, unless it has "
    "check_embedding_ctx_length=False"
)


async def embeddings(router: Router, body: EmbeddingBody, caller: Caller, size: int) -> Parts:
    inputs = as_inputs("input", body.input)
    written = Written(len(inputs))

    def take(index: int, outputs: Mapping[str, Any]) -> None:
        vector = outputs["embeddings"]
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        written.put(index, {"object": "embedding", "index": index, "embedding": vector})

    call = _call(router, body, caller, size)
    try:
        fields = await call.run([({}, inputs)], take, "input[{}]".format)
    except InvalidRequest as error:
        hint = _OF_TIKTOKEN * error.problem.startswith("token id")
        raise InvalidRequest(error.field, error.problem + hint) from None
    return json_parts({"object": "list"} | fields, "data", written.entries)


async def embed(router: Router, body: EmbedBody, caller: Caller, size: int) -> Parts:
    """As in that server, vectors are normalised unless the request says otherwise."""
    inputs = as_inputs("inputs", body.inputs)
    written, call = Written(len(inputs)), _call(router, body, caller, size)
    if body.normalize is None:
        call.set("normalize", True, required=False)
    await call.run(
        [({}, inputs)], lambda i, x: written.put(i, x["embeddings"]), "inputs[{}]".format
    )
    return json_list(written.entries)


def _call(router: Router, body: Embedding, caller: Caller, size: int) -> Call:
    call = Call(router, caller, size, EMBEDDER, body.model)
    call.set_truncation(body)
    call.set("dimensions", body.dimensions)
    call.set("normalize", body.normalize)
    for key in ("input_type", "prompt_name"):
        if (name := getattr(body, key) or None) and "prompt_name" not in call.spec.inputs:
            raise InvalidRequest(key, "the model's files name no prompts; put one before each text")
        call.set("prompt_name", name, key)
    return call
