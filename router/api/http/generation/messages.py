"""A conversation's messages and tools, as a body has them."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
)
from pydantic_core import PydanticCustomError

from volery.common.text.chats import MAX_MESSAGES
from volery.router.api.http.bodies import Body, Many
from volery.router.api.http.open_keys import never

MAX_TOOLS = 128
_LONGEST_TYPE = 64
_MEDIA = re.compile("image|audio|video|file|document")  # in the type of a message's part


def _type_of(tagged: Any) -> str:
    """Pydantic would write a wrong one out in full, which may take seconds."""
    kind = tagged.get("type") if type(tagged) is dict else None
    if kind is not None and (type(kind) is not str or len(kind) > _LONGEST_TYPE):
        raise PydanticCustomError("type", "must be the name of a type", {"key": "type"})
    return kind or ""


def typed(default: Callable[[dict[str, Any]], str]) -> BeforeValidator:
    """For a union that is told apart by `type`, which may be left out."""

    def fill(tagged: Any) -> Any:
        return (
            tagged
            if _type_of(tagged) or type(tagged) is not dict
            else tagged | {"type": default(tagged)}
        )

    return BeforeValidator(fill)


def _no_media(part: Any) -> Any:
    if _MEDIA.search(kind := _type_of(part)):
        problem = "is {kind}, but images, audio, video and files are not supported"
        problem += "; models are served as text"
        raise PydanticCustomError("media", problem, {"kind": kind, "key": "type"})
    return part


TextOnly = BeforeValidator(_no_media)


class Text(Body):
    type: Literal["text"]
    text: str


TextPart = Annotated[Text, TextOnly]


class FunctionCall(Body):
    name: str
    arguments: str


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    unsupported = {
        **never("function_call audio images parts"),
        **dict.fromkeys(["prefix", "partial"], (False,)),  # others' continue_final_message
    }

    role: str
    content: str | Many[TextPart] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text_parts(cls, parts: Any) -> Any:
        """Clients hand back an earlier reply's refusal, which is text, and its thinking."""
        if type(parts) is not list:
            return parts
        kinds = [part.get("type") if type(part) is dict else None for part in parts]
        return [
            {"type": "text", "text": part.get("refusal")} if kind == "refusal" else part
            for part, kind in zip(parts, kinds, strict=True)
            if kind not in ("thinking", "redacted_thinking")
        ]


def only_own_tools(*types: str) -> BeforeValidator:
    """For an API's tools, of which only those with these types, or none, are the client's own."""

    def check(tool: Any) -> Any:
        if (kind := _type_of(tool)) and kind not in types:
            problem = "is {kind}, but only tools that the client runs are supported"
            raise PydanticCustomError("tool", problem, {"kind": kind, "key": "type"})
        return tool

    return BeforeValidator(check)


class FunctionName(Body):
    name: str


class Function(FunctionName):
    unsupported = never("input_schema inputSchema")

    description: str = ""
    parameters: dict[str, Any] = Field(
        default_factory=lambda: {"type": "object", "properties": {}, "additionalProperties": False}
    )
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class Conversation(Body):
    unsupported = {
        **never("chat_template documents functions system reasoning thinking"),
        **never("enable_thinking think thinking_token_budget instructions text"),
        "function_call": ("none", "auto"),
    }

    messages: Many[Message] = Field(max_length=MAX_MESSAGES)
    tools: Many[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: NamedTool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = Field("", description="none turns reasoning off")
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
