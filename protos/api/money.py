"""Credits, the unit of bids, and the whole micro-credits that they are counted in."""

import math
from dataclasses import dataclass
from decimal import Decimal

from volery.protos.api.errors import InvalidRequest

MICRO = 1_000_000
PICO = MICRO * MICRO  # tokens' costs are counted in these, so that none is ever rounded
MOST_MICRO = 10**18  # of any amount or balance, so that the sum of two fits 64 bits


@dataclass(frozen=True)
class Charge:
    """A request's round and what it costs. Amounts are in credits; volery.proto has the details."""

    round: int
    place: int
    round_size: int
    bid: float
    payment: float
    queued_s: float
    unpriced: bool
    cost: float = 0.0  # of its tokens


def to_micro(name: str, credits: float) -> int:
    """A bid or a value. One above any possible balance is cut down, as it would be anyway."""
    if not 0 <= credits < math.inf:
        raise InvalidRequest(name, f"must be a finite number that is not negative, not {credits}")
    return min(round(min(credits, MOST_MICRO) * MICRO), MOST_MICRO)


def as_credits(micro: int) -> Decimal:
    return Decimal(micro).scaleb(-6)
