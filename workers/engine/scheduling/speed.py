"""Measures how fast a worker is, so that the router can compare unequal ones."""

from collections import deque


class Speedometer:
    """The best rate of the last large steps.

    A small step's time is mostly the reading of the weights, which says more of the load than of
    the device. Taking the best leaves out pauses, and the steps that are deep in a long prompt.
    """

    def __init__(self, step_tokens: int) -> None:
        self.tokens_per_s = 0.0  # until there are a few, as the first may include compiling
        self._least_tokens = step_tokens / 2
        self._rates: deque[float] = deque(maxlen=32)

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= self._least_tokens and seconds > 0:
            self._rates.append(tokens / seconds)
            if len(self._rates) >= 3:
                self.tokens_per_s = max(self._rates)
