"""A request's sampling parameters, and the one check of a request that every entry point uses."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from numbers import Integral, Real
from typing import Any, NamedTuple

from volery.protos.api.errors import CONTEXT_OVERFLOW, InvalidRequest
from volery.protos.api.schemas import MAX_SCHEMA_CHARACTERS, check_schema, schema_text

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_LISTED_IDS = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """How to choose tokens and when to stop. protos/volery.proto describes each field."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    json_schema: str | Mapping[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] = ()
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):  # one string, not one for each of its characters
            object.__setattr__(self, "stop", (self.stop,))
        if len(self.logit_bias) > 1 and all(type(token) is int for token in self.logit_bias):
            # In one order, so that a retry looks like its first attempt.
            object.__setattr__(self, "logit_bias", dict(sorted(self.logit_bias.items())))
        if isinstance(self.json_schema, Mapping):
            object.__setattr__(self, "json_schema", schema_text("json_schema", self.json_schema))

    @property
    def size(self) -> int:
        """Internal: about how many bytes they take, found with no walk of them."""
        entries = (
            len(self.logit_bias) + len(self.stop_token_ids) + len(self.stop) + len(self.choice)
        )
        return 16 * entries + len(self.json_schema or "") + len(self.regex or "")

    @property
    def constraint(self) -> str:
        """Internal: the names of the fields that ask for structured output. One may be set."""
        given = self.json_schema is not None, self.json_object, self.regex is not None, self.choice
        return " and ".join(compress(("json_schema", "json_object", "regex", "choice"), given))


class ModelLimits(NamedTuple):
    """What a worker can take."""

    vocab_size: int
    max_context: int
    kv_tokens: int

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence, prompt and output together."""
        return min(self.max_context, self.kv_tokens)

    def overflow(self, name: str, problem: str) -> InvalidRequest:
        """Internal: the error for a request that is too long."""
        cause = (
            "a worker's KV pool, kv_tokens" if self.kv_tokens < self.max_context else "max_context"
        )
        limit = f"{CONTEXT_OVERFLOW} {self.max_length} tokens ({cause})"
        return InvalidRequest(name, f"{problem}. {limit}")


# name: (type, lowest, highest). A field whose default is None may also be None.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, 2**31 - 1),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**63 - 1),
    "n": (Integral, 1, MAX_CHOICES),
    "logprobs": (Integral, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_TOP_LOGPROBS),
}
_DEFAULTS = SamplingParams()


def check_params(params: SamplingParams, vocab_size: int) -> None:
    """Raise InvalidRequest for a parameter of the wrong type or outside its range."""
    for name, limits in _RANGES.items():
        value = getattr(params, name)
        if value is not getattr(_DEFAULTS, name):
            _check_number(name, value, *limits)
    for name in ("stop_token_ids", "logit_bias"):
        if len(getattr(params, name)) > MAX_LISTED_IDS:
            raise InvalidRequest(name, f"has over {MAX_LISTED_IDS:,} token ids")
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    for bias in params.logit_bias.values():
        _check_number("logit_bias", bias, Real, -100, 100)
    if len(params.stop) > MAX_STOP_STRINGS:
        raise InvalidRequest("stop", f"{len(params.stop)} strings; the limit is {MAX_STOP_STRINGS}")
    for stop in params.stop:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_CHARACTERS:
            raise InvalidRequest("stop", f"each must be 1 to {MAX_STOP_CHARACTERS} characters")
    if not isinstance(params.skip_special_tokens, bool):
        raise InvalidRequest("skip_special_tokens", "must be true or false")
    if name := params.constraint:
        _check_constraint(name, params)


def check_request(prompt_ids: Sequence[int], params: SamplingParams, limits: ModelLimits) -> None:
    """Raise InvalidRequest unless a worker with these limits can run the request to its end."""
    check_params(params, limits.vocab_size)
    check_prompt(prompt_ids, params, limits)


def check_prompt(prompt_ids: Sequence[int], params: SamplingParams, limits: ModelLimits) -> None:
    length = len(prompt_ids)
    if not length:
        raise InvalidRequest("prompt", "is empty; at least 1 token is needed")
    if length >= limits.max_length:
        raise limits.overflow("prompt", f"{length} tokens leave no room for output")
    if params.max_tokens and length + params.max_tokens > limits.max_length:
        raise limits.overflow(
            "max_tokens", f"{params.max_tokens} cannot follow a prompt of {length}"
        )
    check_token_ids("prompt", prompt_ids, limits.vocab_size)


def check_token_ids(name: str, ids: Iterable[Any], vocab_size: int) -> None:
    for token in ids:
        whole = type(token) is int or isinstance(token, Integral)  # the first test is far quicker
        if not whole or not 0 <= token < vocab_size:
            raise InvalidRequest(
                name,
                f"token id {reprlib.repr(token)} is outside the vocabulary, 0 to {vocab_size - 1}",
            )


def _check_constraint(name: str, params: SamplingParams) -> None:
    if " and " in name:
        raise InvalidRequest(name, "give only one kind of structured output")
    if name == "json_schema":
        check_schema(name, params.json_schema)
    texts = [params.regex or "", *params.choice]
    if isinstance(params.choice, str) or not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(name, f"must be {'text' if name == 'regex' else 'a list of texts'}")
    if sum(map(len, texts)) + len(params.choice) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(name, f"is over {MAX_SCHEMA_CHARACTERS:,} characters")


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    right_type = isinstance(value, kind) and not isinstance(value, bool)
    if not right_type or not low <= value <= high:  # NaN fails every comparison
        noun = "an integer" if kind is Integral else "a number"
        raise InvalidRequest(
            name, f"must be {noun} from {low} to {high}, not {reprlib.repr(value)}"
        )
