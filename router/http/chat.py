"""/v1/chat/completions."""

import json
import re

import orjson

from volery.protos.errors import InvalidRequest
from volery.protos.outputs import Logprob, Output
from volery.protos.replies import TAGGED_CALLS, CallFormat, ReplyForm
from volery.protos.schemas import ANY_OBJECT, check_schema
from volery.router.core import Generation, Router
from volery.router.http.bodies import ChatBody, Conversation, Message, NamedTool
from volery.router.http.generation import Writer, sampling_params
from volery.router.http.tool_calls import CallParser
from volery.router.http.transport import Json
from volery.router.prompts import Chat


class ChatWriter(Writer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, router: Router, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        newer = body.max_completion_tokens
        params = sampling_params(
            body,
            max_tokens=body.max_tokens if newer is None else newer,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        self._call_format = call_format = router.encoder.call_format
        chat = chat_of(body, call_format, constrained=bool(params.constraint))
        super().__init__(router, body, [chat], params)
        self._tools = {x.function.name for x in body.tools if body.tool_choice != "none"}
        self._parsers: dict[int, CallParser | None] = {}  # for each choice that has begun

    def choice(self, number: int, generation: Generation, output: Output) -> Json:
        message: Json = {"content": output.text}
        if output.index not in self._parsers:
            message["role"] = "assistant"
            call_format = self._call_format if self._tools else None
            self._parsers[output.index] = call_format and CallParser(call_format, self._tools)
        if output.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        finish_reason: str | None = output.finish_reason
        if parser := self._parsers[output.index]:
            content, calls = parser.push(output.text, last=bool(finish_reason))
            message["content"] = content or (None if parser.calls else "")
            if calls:
                message["tool_calls"] = calls
            if parser.calls and parser.whole and finish_reason == "stop":
                finish_reason = "tool_calls"
        entries = [
            self._logprob(x) | {"top_logprobs": list(map(self._logprob, x.top))}
            for x in output.logprobs
        ]
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": None if self._params.logprobs is None else {"content": entries},
            "finish_reason": finish_reason,
        }

    def _logprob(self, entry: Logprob) -> Json:
        spelling = list(self._router.encoder.spelling(entry.token_id))
        return {"token": entry.text, "logprob": entry.logprob, "bytes": spelling}


def chat_of(body: Conversation, call_format: CallFormat | None, constrained: bool = False) -> Chat:
    """`constrained` says that a reply which is no call has a grammar of its own."""
    if body.tools and body.tool_choice != "none" and not call_format:
        raise InvalidRequest("tools", "the model's chat template has no known form of tool calls")
    opens = body.add_generation_prompt
    return Chat(
        list(map(_message, body.messages)),
        [x.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for x in body.tools],
        body.chat_template_kwargs,
        not body.continue_final_message if opens is None else opens,
        body.continue_final_message,
        _form(body, call_format, constrained),
    )


def _form(body: Conversation, call_format: CallFormat | None, constrained: bool) -> ReplyForm:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools) or not all(
        re.fullmatch(r"[\w.-]{1,64}", x, re.A) for x in functions
    ):
        raise InvalidRequest(
            "tools", "each needs its own name, of 1 to 64 letters, digits and _ . -"
        )
    choice, many = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, NamedTool):
        functions, many = {k: x for k, x in functions.items() if k == choice.function.name}, False
    must_call = choice not in ("auto", "none")
    if must_call and not functions:
        raise InvalidRequest("tool_choice", "asks for a function that is not among the tools")
    if must_call and constrained:
        raise InvalidRequest("tool_choice", "forces a call, so structured output cannot apply")
    held = must_call or constrained or not many or any(x.strict for x in functions.values())
    if choice == "none" or not held:
        return ReplyForm()
    tools = []
    for name, function in functions.items():
        if function.parameters.get("type", "object") != "object":
            raise InvalidRequest("tools", f"the parameters of {name} must have the type object")
        schema = json.dumps({"type": "object"} | function.parameters)
        check_schema("tools", schema)
        tools.append((name, schema if must_call or function.strict else ANY_OBJECT))
    return ReplyForm("none", tools, call_format == TAGGED_CALLS, must_call, many)


def _message(message: Message) -> Json:
    """A template tests for keys, so those that were not given stay out."""
    content = message.content
    fields: Json = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _parsed(call.function.arguments),
                },
            }
            for call in message.tool_calls
        ],
    }
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return {"role": message.role, "content": text} | {k: x for k, x in fields.items() if x}


def _parsed(arguments: str) -> object:
    """Templates write them as JSON themselves. A call that was cut short stays as it is."""
    try:
        return orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        return arguments
