"""The request bodies. A key that is not here is refused by name, and null means the default.

Only types are checked here. Ranges are checked where gRPC's are.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from volery.router.prompts import MAX_MESSAGES

MAX_BATCH = 2048  # prompts, documents or inputs in one request
_MOST_KEYS = 256

# An error for each entry of a long list would hold the router up for seconds.
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if type(given) is not dict:
            return given
        if len(given) > _MOST_KEYS:
            raise ValueError(f"has over {_MOST_KEYS} keys")
        return {key: value for key, value in given.items() if value is not None}


class Call(Body):
    model: str = ""
    bid: float | None = Field(None, description="In credits. Or the header X-Volery-Bid")
    value: float | None = Field(None, description="A paced bid. Or the header X-Volery-Value")
    user: str = Field("", description="Has no effect")


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = Field(False, description="Has no effect")


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = Field(True, description="A schema is always enforced")
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = Field(None, min_length=1)


class Generate(Call):
    max_tokens: int | None = None
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: str | Many[str] = Field(default_factory=list)
    stop_token_ids: Many[int] = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)
    # Supported only at the value that changes nothing.
    min_tokens: Literal[0] = 0
    use_beam_search: Literal[False] = False
    skip_special_tokens: Literal[True] = True
    include_stop_str_in_output: Literal[False] = False


class CompletionBody(Generate):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = Field(None, description="Must equal n")
    suffix: Literal[""] = ""


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionCall(Body):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, description="Has no effect")


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    index: int = 0
    function: FunctionCall


class Message(Body):
    role: str
    content: str | Many[TextPart] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Many[ToolCall] = Field(default_factory=list)
    reasoning: str | None = None
    reasoning_content: str | None = None
    # The SDK's own reply objects have these, and clients send those back as they are.
    annotations: Many[Any] = Field(default_factory=list, description="Has no effect")
    parsed: Any = Field(None, description="Has no effect")


class FunctionName(Body):
    name: str


class Function(FunctionName):
    description: str = ""
    parameters: dict[str, Any] = Field(
        default_factory=lambda: {"type": "object", "additionalProperties": False}
    )
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class Conversation(Body):
    messages: Many[Message] = Field(max_length=MAX_MESSAGES)
    tools: Many[Tool] = Field(default_factory=list, max_length=128)
    tool_choice: NamedTool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatBody(Generate, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: Many[Literal["text"]] = Field(default_factory=list)
    store: bool = Field(False, description="Has no effect: nothing is stored")
    metadata: dict[str, Any] = Field(default_factory=dict, description="Has no effect")
    service_tier: Literal["auto", "default"] = "auto"
    safety_identifier: str = Field("", description="Has no effect")
    prompt_cache_key: str = Field("", description="Has no effect; cache_salt keeps caches apart")


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    messages: Many[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    add_special_tokens: bool = Field(True, description="For `prompt`")
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str = ""
    tokens: Many[int]


class Document(Body):
    text: str


class RerankBody(Call):
    query: str
    documents: Many[str | Document] = Field(max_length=MAX_BATCH)
    top_n: int = Field(0, ge=0, description="0 is all")
    return_documents: bool = True
    instruction: str | None = None


class EmbeddingBody(Call):
    input: str | Many[int] | Many[str] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] = "float"


class PipelineBody(Body):
    inputs: dict[str, Any] = Field(default_factory=dict)
    bid: float | None = None
    value: float | None = None
