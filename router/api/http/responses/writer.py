"""Its reply, whole or as events."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import orjson

from volery.router.api.http.answers import Parts, as_named_event, json_array
from volery.router.api.http.errors import Json, describe
from volery.router.api.http.generation.blocks import Block, BlockWriter
from volery.router.api.http.responses import tools
from volery.router.api.http.responses.bodies import CustomTool, Item, ResponsesBody
from volery.router.api.http.responses.history import ID_PREFIX, History, item_id
from volery.router.api.http.responses.translation import as_chat
from volery.router.core import Router

_ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "metadata", "truncation"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "top_logprobs"),
}
_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_CONTENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # by status


class ResponseWriter(BlockWriter):
    ID_PREFIX = ID_PREFIX
    FIELD_NAMES: ClassVar = {
        "prompt": "input",
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "logprobs": "top_logprobs",
        "json_schema": "text.format",
        "json_object": "text.format",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(
        self, router: Router, body: ResponsesBody, items: list[Item], history: History, size: int
    ) -> None:
        """`items` are the whole conversation. `size` is about its bytes and the body's."""
        super().__init__(router, as_chat(body, items))
        self._items, self._history, self._request_size = items, history, size
        self._stores = body.store and history.can_store
        self._tools = {x.name: x for x in tools.offered(body)}
        self._numbers = itertools.count()
        echoed = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        echoed = dict.fromkeys(_ECHOED) | echoed
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model_name,
            "temperature": self._params.temperature,
            "top_p": self._params.top_p,
            **{name: orjson.Fragment(orjson.dumps(x)) for name, x in echoed.items()},
        }

    def _opened(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def _begun(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=block.number, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def _grown(self, block: Block, text: str, packed_logprobs: bytes) -> Iterator[Json]:
        if not self._is_custom(block):  # whose text is known only once its JSON is whole
            more = self._place(block) | self._logprobs(block, packed_logprobs)
            yield self._event(f"{_CONTENTS[block.kind]}.delta", delta=text, **more)

    def _ended(self, block: Block) -> Iterator[Json]:
        item, place, done = self._item(block), self._place(block), f"{_CONTENTS[block.kind]}.done"
        if self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        elif block.kind == "call":
            yield self._event(done, **place, name=item["name"], arguments=block.text)
        else:
            (part,) = item["content"]
            yield self._event(done, **place, **{x: part[x] for x in {"text", "logprobs"} & {*part}})
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=block.number, item=item)

    async def _closed(self) -> Parts:
        """It is stored before its client learns that it has ended, and may go on from it."""
        is_cut = self._finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        ending = {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "usage": self._usage(),
            "charge": self._charge,
        }
        serialised = partial(
            self._offload.run, self._size, lambda: orjson.dumps(self._response(status) | ending)
        )
        reply = await serialised()
        if self._stores and not await self._store(reply):
            self._stores = False
            reply = await serialised()
        if not self._body.stream:
            return [reply]
        return [as_named_event(self._event(status, response=orjson.Fragment(reply)))]

    async def _store(self, reply: bytes) -> bool:
        plain = (self._item(replace(x, packed_logprobs=bytearray())) for x in self._blocks)
        output, size = await self._offload.run(self._size, lambda: [*plain]), self._request_size
        return await self._history.store(self.id, self._items, output, reply, size + self._size)

    def _ending(self, error: Exception | None) -> Parts:
        """OpenAI's SDKs raise at the key `error`, and other clients look for either event."""
        if not error:
            return []
        status, body = describe(error)
        self._stores, self._blocks, details = False, [], body["error"]
        cause = {"code": _FAILURE_CODES.get(status, "server_error"), "message": details["message"]}
        failure = {"type": "error", "sequence_number": next(self._numbers)}
        failed = self._event("failed", response=self._response("failed") | {"error": cause})
        return [as_named_event(x) for x in (details | body | failure, failed)]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        output = list(map(self._item, self._blocks))
        unknown = dict.fromkeys(["error", "incomplete_details", "usage"])
        return self._head | unknown | {"status": status, "store": self._stores, "output": output}

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        tool, namespace = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": tools.as_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and isinstance(self._tools[block.name].tool, CustomTool)

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _CONTENTS[block.kind], "text": block.text}
        if block.kind == "text":
            part["annotations"] = []
        return part | self._logprobs(block, bytes(block.packed_logprobs))

    def _logprobs(self, block: Block, packed: bytes) -> Json:
        return {"logprobs": json_array(self._turn.logprobs(packed))} if block.kind == "text" else {}

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.number}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return item_id(_ITEM_PREFIXES[block.kind], self.id, block.number)

    def _usage(self) -> Json:
        used = self._used
        return {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.output_tokens,
        }
