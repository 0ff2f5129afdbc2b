"""What generation yields, from the engine all the way to the client."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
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
    # Internal: the form that both kinds of logprobs have in a router; see wire/logprobs.py.
    packed_logprobs: bytes = field(default=b"", repr=False)
    packed_prompt_logprobs: bytes = field(default=b"", repr=False)
    stop_string: str = field(default="", compare=False, repr=False)  # internal: that ended it

    @property
    def size(self) -> int:
        """Internal: about how many bytes it takes in a router."""
        packed = len(self.packed_logprobs) + len(self.packed_prompt_logprobs)
        return 4 * len(self.token_ids) + len(self.text) + len(self.reasoning) + packed


def join_outputs(outputs: Iterable[Output]) -> list[Output]:
    """One request's outputs as one for each choice, in the choices' order."""
    choices: dict[int, list[Output]] = {}
    for output in outputs:
        choices.setdefault(output.index, []).append(output)
    return [_join(parts) for _, parts in sorted(choices.items())]


def extend_output(whole: Output, later: Output) -> None:
    """Adds the next output of the same choice, in place."""
    whole.text += later.text
    whole.reasoning += later.reasoning
    whole.token_ids += later.token_ids
    whole.logprobs += later.logprobs
    whole.request_id, whole.cached_tokens = later.request_id, later.cached_tokens
    whole.finish_reason, whole.stop_string = later.finish_reason, later.stop_string
    whole.error, whole.error_field = later.error, later.error_field


def _join(parts: list[Output]) -> Output:
    whole, *rest = parts
    if rest:
        whole = replace(whole, token_ids=list(whole.token_ids), logprobs=list(whole.logprobs))
    for part in rest:
        extend_output(whole, part)
    return whole
