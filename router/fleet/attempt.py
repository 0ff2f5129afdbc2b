"""A request's time at one worker. One that moves has several."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(slots=True)
class Attempt:
    """Times are on the router's monotonic clock, and 0 until they come."""

    worker: str
    sent_at: float
    waited_s: float = 0  # in the worker's queue, which the first token tells
    first_token_at: float = 0
    ended_at: float = 0
    lost: bool = False  # it ended with the worker
    node_ends: Mapping[str, float] | None = None  # of a pipeline
