"""The bodies of the routes that generate or tokenise."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import (
    Field,
    create_model,
    field_validator,
)
from pydantic_core import PydanticCustomError

from volery.common.text.chats import MAX_MESSAGES, check_messages
from volery.protos.api.sampling import PARAMETERS, Parameter
from volery.router.api.http.bodies import Billed, Body, Many
from volery.router.api.http.generation.messages import Conversation, Message
from volery.router.api.http.open_keys import never
from volery.router.prompts import MAX_TOKENIZED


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
        **never("json_schema choice format prompt_embeds lora_path lora"),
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
        **dict.fromkeys(["truncate", "json_object"], (False,)),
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
