"""/v1/chat/completions."""

from volery.protos.api.outputs import Output
from volery.router.api.http.answers import json_array
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.bodies import ChatBody
from volery.router.api.http.generation.choices import ChoiceWriter
from volery.router.api.http.generation.turn import Turn
from volery.router.core import Generation, Router


class ChatWriter(ChoiceWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, router: Router, body: ChatBody) -> None:
        self._turn = turn = Turn(router.models.find(body.model), body)
        super().__init__(router, body, [turn.chat], turn.params)

    def choice(self, number: int, generation: Generation, output: Output) -> Json:
        delta = self._turn.delta(generation, output)
        message: Json = {"content": delta.content or (None if delta.has_calls else "")}
        if delta.is_first:
            message["role"] = "assistant"
        if output.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if delta.calls:
            message["tool_calls"] = delta.calls
        logprobs = None
        if self._params.logprobs is not None:
            logprobs = {"content": json_array(self._turn.logprobs(output.packed_logprobs))}
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def work_bytes(self, generation: Generation, output: Output) -> int:
        return self._turn.work_bytes(output)
