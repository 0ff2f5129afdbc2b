"""Its reply, whole or as events."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import orjson

from volery.router.api.http.answers import Parts, as_named_event
from volery.router.api.http.errors import Json, describe_as_anthropic
from volery.router.api.http.generation.blocks import Block, BlockWriter

_DELTAS = {  # the type of a block's deltas, and the key of their text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    ID_PREFIX, SHORTENS_ANSWER = "msg_", True
    FIELD_NAMES: ClassVar = {
        "prompt": "messages",
        "continue_final_message": "messages",
        "stop": "stop_sequences",
        "json_schema": "output_config.format",
        "response_format": "output_config.format",
        "reasoning_effort": "thinking",
    }

    def _opened(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def _begun(self, block: Block) -> Iterator[Json]:
        content = _content(block)
        yield {"type": "content_block_start", "index": block.number, "content_block": content}

    def _grown(self, block: Block, text: str, packed_logprobs: bytes) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        yield {"type": "content_block_delta", "index": block.number, "delta": delta}

    def _ended(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.number}

    async def _closed(self) -> Parts:
        charge = {"charge": self._charge}
        if not self._body.stream:
            return [
                await self._offload.run(self._size, lambda: orjson.dumps(self._message() | charge))
            ]
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [as_named_event(delta | charge), as_named_event({"type": "message_stop"})]

    def _ending(self, error: Exception | None) -> Parts:
        return [as_named_event(describe_as_anthropic(error)[1])] if error else []

    def _message(self) -> Json:
        content = list(map(_content, self._blocks))
        if self._finish_reason == "tool_calls" and all(x["type"] != "tool_use" for x in content):
            self._finish_reason = "stop"
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": content,
            "usage": self._usage(),
        } | self._stop()

    def _stop(self) -> Json:
        reason = {"stop": "end_turn", "tool_calls": "tool_use"}.get(self._finish_reason or "")
        if self._finish_reason == "length":
            as_asked = self._used.output_tokens == self._params.max_tokens
            reason = "max_tokens" if as_asked else "model_context_window_exceeded"
        elif reason == "end_turn" and self._stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input's tokens are those that were not cached."""
        used = self._used
        return {
            "input_tokens": used.prompt_tokens - used.cached_tokens,
            "cache_read_input_tokens": used.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": used.output_tokens,
        }


def _content(block: Block) -> Json:
    """A call's `input` must be an object. So what the model wrote in place of one is given as text,
    and a call that has just begun or was cut short has an empty one."""
    text = block.text
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    call = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    with contextlib.suppress(orjson.JSONDecodeError):
        if type(orjson.loads(text)) is dict:
            return call | {"input": orjson.Fragment(text)}
    return call if block.is_cut or not text else {"type": "text", "text": f"{block.name}({text})"}
