"""Finds the text that a grammar leaves no choice in, and spells it with the longest tokens.

It goes by masks, a token at a time. llguidance's own search has no bound: see lark.py.
"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MOST_SPELLINGS = 64  # of one text's start
_MOST_S = 0.004  # well within what a grammar may take for a token


def forced_tokens(state: "LLMatcher", pieces: Sequence[bytes], most: int) -> list[int]:
    tokens: list[int] = []
    deadline = time.thread_time() + _MOST_S
    while len(tokens) < most and time.thread_time() < deadline:
        if (token := _forced(state.compute_bitmask(), pieces)) is None:
            break
        state = state if tokens else state.deep_copy()
        state.consume_token(token)
        tokens.append(token)
    return tokens


def _forced(mask: bytes, pieces: Sequence[bytes]) -> int | None:
    """The longest token that every allowed one either starts or starts with."""
    if int.from_bytes(mask).bit_count() > _MOST_SPELLINGS:
        return None
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(pieces), bitorder="little")
    allowed = {pieces[token]: token for token in np.flatnonzero(bits).tolist()}
    if b"" in allowed:  # it may end here
        return None
    agreed = (x for x in allowed if all(x.startswith(y) or y.startswith(x) for y in allowed))
    return allowed.get(max(agreed, key=len, default=b""))
