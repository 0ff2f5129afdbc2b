"""What generation yields, from the engine all the way to the client."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


class Logprob(NamedTuple):
    """A token's log-probability under the model, before penalties, bias and temperature."""

    token_id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    text: str
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at this position, best first


@dataclass(slots=True)
class Output:
    """New output of one choice of a request or, once joined, all of it."""

    request_id: str
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # on choice 0's first output
    error: str | None = None  # the request failed: nothing follows, for any of its choices
    error_field: str | None = None  # internal: set if the error is the caller's
    reasoning: str = ""  # a chat reply's <think> block, which `text` then leaves out
    waited_s: float = field(default=0, compare=False, repr=False)  # internal: in the engine's queue


def join_outputs(outputs: Iterable[Output]) -> list[Output]:
    """One request's outputs as one for each choice, in the choices' order."""
    choices: dict[int, list[Output]] = {}
    for output in outputs:
        choices.setdefault(output.index, []).append(output)
    return [_join(parts) for _, parts in sorted(choices.items())]


def _join(parts: list[Output]) -> Output:
    first, last = parts[0], parts[-1]
    if first is last:
        return first
    return Output(
        last.request_id,
        last.index,
        "".join(part.text for part in parts),
        [token for part in parts for token in part.token_ids],
        last.finish_reason,
        last.cached_tokens,
        [logprob for part in parts for logprob in part.logprobs],
        first.prompt_logprobs,
        last.error,
        last.error_field,
        "".join(part.reasoning for part in parts),
    )
