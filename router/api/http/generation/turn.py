"""One turn of a chat, in whichever API: what is asked of the model, and how its reply is read."""

from collections.abc import Iterator
from typing import NamedTuple

from volery.common.text.formats.parts.parser import CallParser
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.outputs import Logprob, Output
from volery.protos.wire.logprobs import unpack_logprobs
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.bodies import ChatBody
from volery.router.api.http.generation.conversation import chat_of
from volery.router.api.http.generation.params import sampling_params
from volery.router.core import Generation
from volery.router.served_model import ServedModel


class Delta(NamedTuple):
    """What is new of a choice, besides its reasoning."""

    is_first: bool
    content: str
    calls: list[Json]  # as OpenAI streams them
    has_calls: bool  # here or before
    finish_reason: str | None


class Turn:
    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        newer = body.max_completion_tokens
        self.params = sampling_params(
            body,
            model.sampling_defaults,
            max_tokens=body.max_tokens if newer is None else newer,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        self._encoder = model.encoder
        self.chat = chat_of(body, model.encoder.template, constrained=bool(self.params.constraint))
        self._tools = {
            x.function.name: x.function.parameters for x in body.tools if body.tool_choice != "none"
        }
        self._parsers: dict[int, CallParser | None] = {}  # for each choice that has begun

    def delta(self, generation: Generation, output: Output) -> Delta:
        if is_first := output.index not in self._parsers:
            self._parsers[output.index] = self._parser(generation)
        if not (parser := self._parsers[output.index]):
            return Delta(is_first, output.text, [], False, output.finish_reason)
        content, calls = parser.push(output.text, last=bool(output.finish_reason))
        calls_tools = parser.calls and parser.whole and output.finish_reason == "stop"
        finish_reason = "tool_calls" if calls_tools else output.finish_reason
        return Delta(is_first, content, calls, bool(parser.calls), finish_reason)

    def work_bytes(self, output: Output) -> int:
        """About how much `delta` and `logprobs` have to go through."""
        return output.size + (0 if output.index in self._parsers else len(self.chat.prefill))

    def logprobs(self, packed: bytes) -> Iterator[Json]:
        for entry in unpack_logprobs(packed):
            yield self._logprob(entry) | {"top_logprobs": list(map(self._logprob, entry.top))}

    def _parser(self, generation: Generation) -> CallParser | None:
        if not (self._tools and (call_format := self._encoder.template.call_format)):
            return None
        prefill = self._encoder.form(self.chat, generation.prompt_ids).prefill
        return call_format.parser(self._tools, prefill)

    def _logprob(self, entry: Logprob) -> Json:
        spelling = list(self._encoder.spelling(entry.token_id))
        return {"token": entry.text, "logprob": entry.logprob, "bytes": spelling}
