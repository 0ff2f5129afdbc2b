"""Its request body, and the items of a conversation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from volery.router.api.http.bodies import Body, Many
from volery.router.api.http.generation.bodies import NamedSchema, OneReply
from volery.router.api.http.generation.messages import (
    MAX_TOOLS,
    Function,
    FunctionName,
    TextOnly,
    only_own_tools,
    typed,
)
from volery.router.api.http.open_keys import never

MAX_INPUT_ITEMS = 65_536
MAX_METADATA = 64
_BY_TYPE = Field(discriminator="type")


class Text(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Part = Annotated[Text | Refusal, _BY_TYPE, TextOnly]


class Message(Body):
    unsupported = never("tool_calls tool_call_id")

    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Many[Part]


class Reasoning(Body):
    type: Literal["reasoning"]
    content: Many[Text] = Field(default_factory=list)
    summary: Many[Text] = Field(default_factory=list)


class Call(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutput(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Many[Part]


class Reference(Body):
    """To an item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _usual_type(item: dict[str, Any]) -> str:
    return "item_reference" if item.keys() - {"type"} == {"id"} else "message"


Item = Message | Reasoning | Call | CustomCall | CallOutput
InputItem = Annotated[Item | Reference, _BY_TYPE, typed(_usual_type)]


class Items(Body):
    """As the store has them."""

    items: Many[Annotated[Item, _BY_TYPE]]


class FunctionTool(Function):
    unsupported = {**Function.unsupported, **never("function")}

    type: Literal["function"]


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(FunctionName):
    type: Literal["custom"]
    description: str = ""
    format: InputFormat = InputFormat()


_FUNCTION_BY_DEFAULT = typed(lambda _: "function")


class Namespace(FunctionName):
    type: Literal["namespace"]
    description: str = ""
    tools: Many[Annotated[FunctionTool | CustomTool, _BY_TYPE, _FUNCTION_BY_DEFAULT]] = Field(
        max_length=MAX_TOOLS
    )


Tool = Annotated[
    FunctionTool | CustomTool | Namespace,
    _BY_TYPE,
    _FUNCTION_BY_DEFAULT,
    only_own_tools("function", "custom", "namespace"),
]


class NamedTool(FunctionName):
    type: Literal["function", "custom", "namespace"]
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedTool] = Field(max_length=MAX_TOOLS)


ToolChoice = Annotated[NamedTool | AllowedTools, _BY_TYPE, _FUNCTION_BY_DEFAULT]


class PlainFormat(Body):
    unsupported = never("schema json_schema")

    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
    name: str = "answer"


class TextConfig(Body):
    format: Annotated[PlainFormat | SchemaFormat, _BY_TYPE, typed(lambda _: "text")] = PlainFormat(
        type="text"
    )


class ReasoningConfig(Body):
    effort: str | None = None


class ResponsesBody(OneReply):
    unsupported = {
        **OneReply.unsupported,
        **never("messages system conversation context_management"),
        "background": (False,),
    }

    input: str | Annotated[Many[InputItem], Field(max_length=MAX_INPUT_ITEMS)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Many[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Many[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: dict[str, str] = Field(default_factory=dict, max_length=MAX_METADATA)
