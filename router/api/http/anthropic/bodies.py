"""Its request body."""

from typing import Annotated, Any, Literal

from pydantic import Field

from volery.common.text.chats import MAX_MESSAGES
from volery.router.api.http.bodies import Body, Many
from volery.router.api.http.generation.bodies import NamedSchema, OneReply
from volery.router.api.http.generation.messages import (
    MAX_TOOLS,
    Text,
    TextOnly,
    TextPart,
    only_own_tools,
)
from volery.router.api.http.open_keys import never


class Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class ToolReference(Body):
    """A search for tools has found one. The model is shown every tool anyway."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[Annotated[Text | ToolReference, Field(discriminator="type"), TextOnly]] = ""


Block = Annotated[Text | Thinking | ToolUse | ToolResult, Field(discriminator="type"), TextOnly]


class Message(Body):
    unsupported = never("tool_calls tool_call_id")

    role: Literal["user", "assistant", "system"]
    content: str | Many[Block]


class Tool(Body):
    unsupported = never("function parameters")

    name: str
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSwitch(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Body):
    effort: str | None = None
    format: SchemaFormat | None = None


class MessagesBody(OneReply):
    unsupported = {**OneReply.unsupported, **never("top_logprobs mcp_servers container thread")}

    messages: Many[Message] = Field(max_length=MAX_MESSAGES)
    system: str | Many[TextPart] = ""
    stop_sequences: Many[str] | None = None
    tools: Many[Annotated[Tool, only_own_tools("custom")]] = Field(
        default_factory=list, max_length=MAX_TOOLS
    )
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: SchemaFormat | None = Field(None, description="Or in `output_config`")
