"""Its request, as chat's."""

from collections.abc import Iterable, Iterator

import orjson

from volery.protos.api.errors import InvalidRequest
from volery.router.api.http.anthropic.bodies import (
    Block,
    Message,
    MessagesBody,
    Thinking,
    ToolReference,
    ToolResult,
    ToolUse,
)
from volery.router.api.http.errors import Json
from volery.router.api.http.generation import messages as chat
from volery.router.api.http.generation.bodies import ChatBody, ResponseFormat

# Claude Code opens its instructions with a block that differs in each request, and that Anthropic
# takes out. Left in, it would keep everything after it from ever being cached.
_ATTRIBUTION = "x-anthropic-billing-header:"


def as_chat(body: MessagesBody) -> ChatBody:
    system = _text(body.system)
    messages = [chat.Message(role="system", content=system)] if system else []
    for number, message in enumerate(body.messages):
        messages += _messages(number, message)
    last = messages[-1] if messages else None
    is_prefill = bool(last and last.role == "assistant" and not last.tool_calls)
    if last and is_prefill and not last.content:
        is_prefill, messages = False, messages[:-1]
    asked = body.output_config.format or body.output_format
    functions = [
        chat.Function(
            name=x.name, description=x.description, parameters=x.input_schema, strict=x.strict
        )
        for x in body.tools
    ]
    return body.chat_body(
        messages,
        continue_final_message=is_prefill,
        stop=body.stop_sequences,
        tools=[chat.Tool(type="function", function=x) for x in functions],
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        reasoning_effort=_effort(body),
        response_format=asked and ResponseFormat(type="json_schema", json_schema=asked),
    )


def _messages(number: int, message: Message) -> Iterator[chat.Message]:
    """Each result of a tool is a message of its own, before what the user says."""
    blocks = [] if isinstance(message.content, str) else message.content
    _check_blocks(number, message.role, blocks)
    results = [x for x in blocks if isinstance(x, ToolResult)]
    for result in results:
        content = _text(result.content)
        yield chat.Message(role="tool", content=content, tool_call_id=result.tool_use_id)
    if (text := _text(message.content)) or not results:
        yield chat.Message(
            role=message.role,
            content=text,
            reasoning="".join(x.thinking for x in blocks if isinstance(x, Thinking)),
            tool_calls=[_call(x) for x in blocks if isinstance(x, ToolUse)],
        )


def _check_blocks(number: int, role: str, blocks: list[Block]) -> None:
    for kind, owner in ((ToolUse, "assistant"), (ToolResult, "user")):
        if role != owner and (stray := [x for x in blocks if isinstance(x, kind)]):
            problem = f"has a {stray[0].type}, which only the {owner}'s may"
            raise InvalidRequest(f"messages[{number}]", problem)


def _call(use: ToolUse) -> chat.ToolCall:
    try:
        arguments = orjson.dumps(use.input).decode()
    except orjson.JSONEncodeError:
        raise InvalidRequest("messages", "a tool's input is nested too deep") from None
    return chat.ToolCall(id=use.id, function=chat.FunctionCall(name=use.name, arguments=arguments))


def _text(content: str | Iterable[object]) -> str:
    if isinstance(content, str):
        return content
    texts = (x.text for x in content if isinstance(x, chat.Text | ToolReference))
    return "\n".join(x for x in texts if not x.startswith(_ATTRIBUTION))


def _tool_choice(body: MessagesBody) -> str | Json:
    if (choice := body.tool_choice).type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _effort(body: MessagesBody) -> str | None:
    """With no word of thinking, a model does as it does by default."""
    if body.thinking and body.thinking.type == "disabled":
        return "none"
    return body.output_config.effort or ("medium" if body.thinking else None)
