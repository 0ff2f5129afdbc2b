"""The one declaration of the sampling parameters, and the one check of a request.

The HTTP bodies, the Python clients and the command line take their parameters from here.
"""

import reprlib
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from itertools import compress
from numbers import Integral, Real
from types import UnionType
from typing import Any, NamedTuple, TypeVar

from volery.protos.api.errors import CONTEXT_OVERFLOW, InvalidRequest
from volery.protos.api.schemas import MAX_SCHEMA_CHARACTERS, check_schema, schema_text

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_LISTED_IDS = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_CHARACTERS, MAX_BAD_WORDS_CHARACTERS = 2048, 256, 32 << 10


T = TypeVar("T")


def _parameter(default: T, help: str, limits: tuple[float, float] | None = None) -> T:
    """A number has `limits`. volery.proto has a field of the same name, with the details."""
    return field(default=default, metadata={"help": help, "limits": limits})


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """How to choose tokens and when to stop."""

    max_tokens: int | None = _parameter(
        None, "default: until the model stops or the context is full", (1, 2**31 - 1)
    )
    temperature: float = _parameter(1.0, "0 is greedy (default: 1)", (0, 100))
    top_k: int = _parameter(0, "keep so many of the best tokens; 0 is all", (-1, 2**31 - 1))
    top_p: float = _parameter(1.0, "keep the best tokens up to this probability", (0, 1))
    min_p: float = _parameter(0.0, "drop tokens under this share of the best one's chance", (0, 1))
    repetition_penalty: float = _parameter(1.0, "divides the scores of seen tokens", (0.01, 100))
    presence_penalty: float = _parameter(0.0, "taken once from each output token's score", (-2, 2))
    frequency_penalty: float = _parameter(0.0, "the same, for each time it was output", (-2, 2))
    logit_bias: Mapping[int, float] = field(
        default_factory=dict, metadata={"help": "ID=BIAS, added to that token's score"}
    )
    seed: int | None = _parameter(None, "fixes the random draws", (-(2**63), 2**63 - 1))
    n: int = _parameter(1, "number of choices", (1, MAX_CHOICES))
    logprobs: int | None = _parameter(
        None, "report each token's logprob, and so many of the best", (0, MAX_TOP_LOGPROBS)
    )
    prompt_logprobs: int | None = _parameter(None, "the same for the prompt", (0, MAX_TOP_LOGPROBS))
    stop: Sequence[str] = _parameter((), "end a choice at any of these texts")
    stop_token_ids: Sequence[int] = _parameter((), "end a choice at any of these tokens")
    ignore_eos: bool = _parameter(False, "go on past the end-of-text token")
    json_schema: str | Mapping[str, Any] | None = _parameter(
        None, "the answer validates against it"
    )
    json_object: bool = _parameter(False, "the answer is a JSON object")
    regex: str | None = _parameter(None, "the answer matches it")
    choice: Sequence[str] = _parameter((), "the answer is one of these")
    skip_special_tokens: bool = _parameter(True, "leave special tokens' names out of the text")
    min_tokens: int = _parameter(0, "nothing ends a choice within so many tokens", (0, 2**31 - 1))
    bad_words: Sequence[str] = _parameter((), "no run of whole tokens spells one of these")

    def __post_init__(self) -> None:
        for name in ("stop", "bad_words"):
            if isinstance(text := getattr(self, name), str):  # and not each of its characters
                object.__setattr__(self, name, (text,))
        if len(self.logit_bias) > 1 and all(type(token) is int for token in self.logit_bias):
            # In one order, so that a retry looks like its first attempt.
            object.__setattr__(self, "logit_bias", dict(sorted(self.logit_bias.items())))
        if isinstance(self.json_schema, Mapping):
            object.__setattr__(self, "json_schema", schema_text("json_schema", self.json_schema))

    def given(self) -> list[tuple[str, Any]]:
        """Internal: those that are not their defaults. A new parameter does not change this."""
        values = ((name, getattr(self, name), x.default) for name, x in PARAMETERS.items())
        return [(name, x) for name, x, default in values if x != default and x != []]

    @property
    def size(self) -> int:
        """Internal: about how many bytes they take, found with no walk of them."""
        lists = self.logit_bias, self.stop_token_ids, self.stop, self.choice, self.bad_words
        return 16 * sum(map(len, lists)) + len(self.json_schema or "") + len(self.regex or "")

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
    windowed_tokens: int = 0  # the longest sequence that fits the pool, if windows make that more

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence, prompt and output together."""
        return min(self.max_context, max(self.kv_tokens, self.windowed_tokens))

    def overflow(self, name: str, problem: str) -> InvalidRequest:
        """Internal: the error for a request that is too long."""
        cause = (
            "a worker's KV pool, kv_tokens" if self.max_length < self.max_context else "max_context"
        )
        limit = f"{CONTEXT_OVERFLOW} {self.max_length} tokens ({cause})"
        return InvalidRequest(name, f"{problem}. {limit}")


class Parameter(NamedTuple):
    """Internal: one field of SamplingParams."""

    kind: type  # int, float, bool or str; Sequence or Mapping for several values
    entry_kind: type | None  # of a Sequence's values
    default: Any
    help: str
    limits: tuple[float, float] | None


def _describe(each: Field[Any]) -> Parameter:
    hint: Any = typing.get_args(each.type)[0] if isinstance(each.type, UnionType) else each.type
    return Parameter(
        kind=typing.get_origin(hint) or hint,
        entry_kind=next(iter(typing.get_args(hint)), None),
        default=getattr(SamplingParams(), each.name),
        help=each.metadata["help"],
        limits=each.metadata.get("limits"),
    )


PARAMETERS = {each.name: _describe(each) for each in fields(SamplingParams)}


def check_params(params: SamplingParams, vocab_size: int) -> None:
    """Raise InvalidRequest for a parameter of the wrong type or outside its range."""
    for name, parameter in PARAMETERS.items():
        if (value := getattr(params, name)) is parameter.default:
            continue
        if parameter.limits:
            _check_number(
                name, value, Integral if parameter.kind is int else Real, *parameter.limits
            )
        elif parameter.default is True and not isinstance(value, bool):  # None would turn it off
            raise InvalidRequest(name, "must be true or false")
    for name in ("stop_token_ids", "logit_bias"):
        if len(getattr(params, name)) > MAX_LISTED_IDS:
            raise InvalidRequest(name, f"has over {MAX_LISTED_IDS:,} token ids")
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    for bias in params.logit_bias.values():
        _check_number("logit_bias", bias, Real, -100, 100)
    _check_texts("stop", params.stop, MAX_STOP_STRINGS, MAX_STOP_CHARACTERS)
    _check_bad_words(params.bad_words)
    if params.max_tokens and params.min_tokens > params.max_tokens:
        raise InvalidRequest("min_tokens", f"is over max_tokens, {params.max_tokens}")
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
    for name, tokens in (("max_tokens", params.max_tokens), ("min_tokens", params.min_tokens)):
        if tokens and length + tokens > limits.max_length:
            raise limits.overflow(name, f"{tokens} cannot follow a prompt of {length}")
    check_token_ids("prompt", prompt_ids, limits.vocab_size)


def check_token_ids(name: str, ids: Iterable[Any], vocab_size: int) -> None:
    for token in ids:
        whole = type(token) is int or isinstance(token, Integral)  # the first test is far quicker
        if not whole or not 0 <= token < vocab_size:
            raise InvalidRequest(
                name,
                f"token id {reprlib.repr(token)} is outside the vocabulary, 0 to {vocab_size - 1}",
            )


def _check_texts(name: str, texts: Sequence[str], most: int, longest: int) -> None:
    if len(texts) > most:
        raise InvalidRequest(name, f"{len(texts)} strings; the limit is {most}")
    if not all(isinstance(text, str) and 0 < len(text) <= longest for text in texts):
        raise InvalidRequest(name, f"each must be 1 to {longest} characters")


def _check_bad_words(words: Sequence[str]) -> None:
    _check_texts("bad_words", words, MAX_BAD_WORDS, MAX_BAD_WORD_CHARACTERS)
    if any(map(str.isspace, words)):
        raise InvalidRequest("bad_words", "one is nothing but white space")
    if sum(map(len, words)) > MAX_BAD_WORDS_CHARACTERS:
        raise InvalidRequest("bad_words", f"have over {MAX_BAD_WORDS_CHARACTERS:,} characters")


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
