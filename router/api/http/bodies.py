"""The request bodies. Null means the default, and open_keys.py judges a key that is not here.

Only types are checked here. Ranges are checked where gRPC's are.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from volery.common.text.chats import MAX_MESSAGES, check_messages
from volery.protos.api.sampling import PARAMETERS, Parameter
from volery.router.api.http.errors import as_invalid
from volery.router.api.http.open_keys import Unsupported, never, objection
from volery.router.prompts import MAX_TOKENIZED

MAX_BATCH = 2048  # prompts, documents or inputs in one request
MAX_TOOLS = 128
_MOST_KEYS = 256
_LONGEST_TYPE = 64
_MEDIA = re.compile("image|audio|video|file|document")  # in the type of a message's part

# An error for each entry of a long list would hold the router up for seconds.
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _checked(cls, given: Any) -> Any:
        if type(given) is not dict:
            return given
        if len(given) > _MOST_KEYS:
            raise ValueError(f"has over {_MOST_KEYS} keys")
        given, (keys, known) = {k: x for k, x in given.items() if x is not None}, _keys_of(cls)
        for key in sorted(given.keys() - keys):
            if problem := objection(key, given[key], known, cls.unsupported):
                raise PydanticCustomError("unknown_key", problem, {"key": key})
        return given

    @classmethod
    def validated(cls, given: object) -> Self:
        """Raises InvalidRequest."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise as_invalid(error) from None


@cache
def _keys_of(model: type[Body]) -> tuple[frozenset[str], frozenset[str]]:
    """Those that it takes, and all that it has heard of."""
    keys = frozenset(field.alias or name for name, field in model.model_fields.items())
    return keys, keys.union(model.unsupported)


class Bidding(Body):
    bid: float | None = Field(None, description="In credits. Or the header X-Volery-Bid")
    value: float | None = Field(None, description="A paced bid. Or the header X-Volery-Value")
    priority: int = Field(
        0,
        ge=-(2**31),
        lt=2**31,
        description="Below 0, a bid of so many thousandths. Above 0, it yields to other requests",
    )


class Billed(Bidding):
    model: str = ""


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema", description="It is always enforced")


class ResponseFormat(Body):
    unsupported = never("schema regex grammar")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    unsupported = {
        **never("grammar structural_tag whitespace_pattern"),
        "disable_additional_properties": (False,),
    }

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = Field(None, min_length=1)


# OpenAI's API has its own ways to give these sampling parameters. It takes the rest as declared.
SPELT_OTHERWISE = {"logit_bias", "logprobs", "prompt_logprobs"}
SPELT_OTHERWISE |= {"json_schema", "json_object", "regex", "choice"}
PLAIN_PARAMETERS = [name for name in PARAMETERS if name not in SPELT_OTHERWISE]


def _field_of(parameter: Parameter) -> tuple[Any, Any]:
    kind: Any = parameter.kind
    if parameter.entry_kind:
        kind = Many[parameter.entry_kind]  # type: ignore[name-defined]
    elif parameter.default is None:
        kind |= None
    return kind, Field(parameter.default, description=parameter.help)


if TYPE_CHECKING:
    _Sampled = Billed
else:
    _fields = {name: _field_of(PARAMETERS[name]) for name in PLAIN_PARAMETERS}
    _Sampled = create_model("Sampled", __base__=Billed, **_fields)


class Generate(_Sampled):
    unsupported = {  # OpenAI's, vLLM's, SGLang's, llama.cpp's, Ollama's, TGI's and OpenRouter's
        **never("max_new_tokens max_output_tokens max_length n_predict num_predict options"),
        **never("stop_sequences stop_regex allowed_token_ids logits_processors"),
        **never("guided_grammar guided_whitespace_pattern structural_tag grammar ebnf regex"),
        **never("json_schema format prompt_embeds lora_path lora"),
        **never("prompt_logprobs samplers sampling_params extra_body custom_logit_processor"),
        **dict.fromkeys(["min_new_tokens", "mirostat", "top_a"], (0,)),
        **dict.fromkeys(["no_repeat_ngram_size", "dry_multiplier", "xtc_probability"], (0,)),
        **dict.fromkeys(["dynatemp_range", "epsilon_cutoff", "eta_cutoff"], (0,)),
        **dict.fromkeys(["typical_p", "tfs_z", "repeat_penalty", "length_penalty"], (1,)),
        **dict.fromkeys(["num_beams", "num_return_sequences", "guidance_scale"], (1,)),
        **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], (False,)),
        **dict.fromkeys(["no_stop_trim", "return_tokens_as_token_ids", "watermark"], (False,)),
        **never("random_seed sampling_seed suppress_tokens bad_words_ids nvext"),
        **dict.fromkeys(["mirostat_mode", "top_n_sigma"], (0, -1)),
        "do_sample": (True,),
        "truncate": (False,),
    }

    max_tokens: int | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    stop: str | Many[str] = Field(default_factory=list)
    cache_salt: str = ""
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)
    truncate_prompt_tokens: int | None = Field(None, description="-1 is as many as fit")
    truncation_side: Literal["left", "right"] = "left"

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _keeps_some(cls, tokens: int) -> int:
        if tokens < 1 and tokens != -1:
            raise PydanticCustomError("range", "must be at least 1, or -1")
        return tokens


class CompletionBody(Generate):
    unsupported = {
        **Generate.unsupported,
        **never("suffix messages system tools max_completion_tokens images"),
        "top_logprobs": (0,),
        "add_special_tokens": (True,),
    }

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = Field(None, description="Must equal n")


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


class ChatBody(Generate, Conversation):
    unsupported = {
        **Generate.unsupported,
        **Conversation.unsupported,
        **never("prompt audio"),
        **dict.fromkeys(["echo", "add_special_tokens"], (False,)),
        **dict.fromkeys(["include_reasoning", "separate_reasoning"], (True,)),
        "web_search_options": (),
        "best_of": (1,),
        "modalities": ([], ["text"]),
        "verbosity": ("medium",),
    }

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0


class OneReply(Generate):
    """Of an API that is translated into chat. It takes the same extra parameters."""

    unsupported = {
        **Generate.unsupported,
        **never("prompt reasoning_effort max_completion_tokens"),
        **dict.fromkeys(["logprobs", "echo", "continue_final_message"], (False,)),
        "add_generation_prompt": (True,),
    }

    n: Literal[1] = 1
    return_token_ids: Literal[False] = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def chat_body(self, messages: list[Message], **fields: Any) -> ChatBody:
        """A field that is None keeps what this body has under chat's own name."""
        check_messages(messages)
        same = {x: getattr(self, x) for x in self.model_fields_set & OneReply.model_fields.keys()}
        given = {name: x for name, x in fields.items() if x is not None}
        return ChatBody.validated(same | given | {"messages": messages})


class TokenizeBody(Conversation):
    model: str = ""
    prompt: str | None = None
    messages: Many[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    add_special_tokens: bool = Field(True, description="For `prompt`")
    return_token_strs: bool = False


class DetokenizeBody(Body):
    unsupported = {"skip_special_tokens": (False,)}

    model: str = ""
    tokens: Many[int] = Field(max_length=MAX_TOKENIZED)
