"""Its request, as chat's."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from volery.router.api.http.generation import messages as chat
from volery.router.api.http.generation.bodies import ChatBody, ResponseFormat
from volery.router.api.http.responses import tools
from volery.router.api.http.responses.bodies import (
    Call,
    CallOutput,
    CustomCall,
    Item,
    Message,
    Part,
    Reasoning,
    ResponsesBody,
    SchemaFormat,
)

_LOGPROBS = "message.output_text.logprobs"


def as_chat(body: ResponsesBody, items: Iterable[Item]) -> ChatBody:
    """`items` are the whole conversation."""
    system = [chat.Message(role="system", content=body.instructions)] if body.instructions else []
    return body.chat_body(
        system + _messages(items),
        max_tokens=body.max_output_tokens,
        tools=[chat.Tool(type="function", function=x.function()) for x in tools.offered(body)],
        tool_choice=tools.tool_choice(body),
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        response_format=_format(body),
        logprobs=_LOGPROBS in body.include or bool(body.top_logprobs),
        top_logprobs=body.top_logprobs,
        truncate_prompt_tokens=-1 if body.truncation == "auto" else None,
    )


@dataclass
class _Reply:
    """The assistant's items in a row, which are one message of a chat."""

    reasonings: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[chat.ToolCall] = field(default_factory=list)

    def add(self, item: Message | Reasoning | Call | CustomCall) -> None:
        if isinstance(item, Reasoning):
            self.reasonings.append(_text(item.content or item.summary))
        elif isinstance(item, Call | CustomCall):
            name = tools.function_name(item.name, item.namespace)
            arguments = item.arguments if isinstance(item, Call) else tools.as_arguments(item.input)
            function = chat.FunctionCall(name=name, arguments=arguments)
            self.calls.append(chat.ToolCall(id=item.call_id, function=function))
        else:
            self.texts.append(_text(item.content))

    def message(self) -> chat.Message:
        reasoning, text = "\n".join(self.reasonings), "\n".join(self.texts)
        return chat.Message(
            role="assistant", content=text, reasoning=reasoning, tool_calls=self.calls
        )


def _messages(items: Iterable[Item]) -> list[chat.Message]:
    turns: list[chat.Message | _Reply] = []
    for item in items:
        if isinstance(item, CallOutput):
            content = _text(item.output)
            turns.append(chat.Message(role="tool", content=content, tool_call_id=item.call_id))
        elif isinstance(item, Message) and item.role != "assistant":
            turns.append(chat.Message(role=item.role, content=_text(item.content)))
        else:
            if not turns or not isinstance(reply := turns[-1], _Reply):
                turns.append(reply := _Reply())
            reply.add(item)
    return [x.message() if isinstance(x, _Reply) else x for x in turns]


def _text(content: str | Iterable[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _format(body: ResponsesBody) -> ResponseFormat | None:
    if isinstance(asked := body.text.format, SchemaFormat):
        return ResponseFormat(type="json_schema", json_schema=asked)
    return None if asked.type == "text" else ResponseFormat(type=asked.type)
