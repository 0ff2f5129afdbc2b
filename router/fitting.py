"""What a request lets the router cut, where its prompt and its answer would not fit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from volery.protos.api.sampling import ModelLimits, SamplingParams

_USUAL_ROOM = 1024  # tokens, for an answer with no `max_tokens`; at most a quarter of the context


class Fitting(NamedTuple):
    """By default nothing is cut, and such a request is refused."""

    prompt_tokens: int | None = None  # to keep; -1 is as many as leave room for the answer
    keeps_start: bool = False  # of the prompt, instead of its end
    shortens_answer: bool = False  # `max_tokens` gives way to the end of the context

    def prompt(
        self, ids: Sequence[int], params: SamplingParams, limits: ModelLimits, bos_id: int | None
    ) -> Sequence[int]:
        """BOS stays, as models go astray without it. The answer takes at most half the context."""
        if (most := self.prompt_tokens) == -1:
            usual = max(min(_USUAL_ROOM, limits.max_length // 4), params.min_tokens)
            most = limits.max_length - min(params.max_tokens or usual, limits.max_length // 2)
        if most is None or len(ids) <= most:
            return ids
        head = most if self.keeps_start else int(ids[0] == bos_id and most > 1)
        return [*ids[:head], *ids[len(ids) - (most - head) :]]

    def params(self, params: SamplingParams, prompt_tokens: int, most: int) -> SamplingParams:
        """`most` is the longest sequence."""
        if self.shortens_answer and prompt_tokens + (params.max_tokens or 0) > most:
            return replace(params, max_tokens=None)
        return params


WHOLE = Fitting()
