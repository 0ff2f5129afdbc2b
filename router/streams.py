"""Holds each request's outputs until its reader takes them, and decides when to wake the reader.

A router can send only some 10,000 messages a second, but a message carries many tokens for nearly
the price of one. So the first and last outputs go at once, and the others merge on a timer.
"""

import asyncio
from collections.abc import AsyncIterator

from volery.protos.errors import failure
from volery.protos.outputs import Logprob, Output, join_outputs

MIN_FLUSH_S = 0.02
MAX_FLUSH_S = 0.2
FLUSHES_PER_S = 5000  # over all streams: the interval grows with their number


class FlushTimer:
    """One timer for all streams. It runs only while some have output waiting."""

    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._interval = MIN_FLUSH_S

    def wake_soon(self, event: asyncio.Event) -> None:
        if not self._due:
            asyncio.get_running_loop().call_later(self._interval, self._flush)
        self._due.add(event)

    def _flush(self) -> None:
        self._interval = min(max(len(self._due) / FLUSHES_PER_S, MIN_FLUSH_S), MAX_FLUSH_S)
        for event in self._due:
            event.set()
        self._due.clear()


class Stream:
    """One request's outputs. A slow reader holds up nobody: its outputs merge while they wait."""

    def __init__(self, choices: int, timer: FlushTimer | None) -> None:
        """With no timer, the reader wakes only at the end."""
        self.choices_left = choices
        self.cached_tokens = 0  # the first choice's hit: the others also hit what it computes
        self.output_tokens = 0
        self.prompt_logprobs: list[Logprob] = []
        self._timer = timer
        self._outputs: list[Output] = []
        self._started = False
        self.error: Exception | None = None
        self._ready = asyncio.Event()

    @property
    def ended(self) -> bool:
        return not self.choices_left or self.error is not None

    def put(self, output: Output) -> None:
        if output.error:
            self.fail(failure(output.error, output.error_field))
            return
        if not output.index:
            self.cached_tokens = output.cached_tokens
            self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        self._outputs.append(output)
        self.output_tokens += len(output.token_ids)
        self.choices_left -= output.finish_reason is not None
        if self.ended or (self._timer and not self._started):
            self._started = True
            self._ready.set()
        elif self._timer:
            self._timer.wake_soon(self._ready)

    def fail(self, error: Exception) -> None:
        self.error = error
        self._ready.set()

    async def __aiter__(self) -> AsyncIterator[list[Output]]:
        """What is new, joined by choice. A failure is raised after the output that came before."""
        while self._outputs or not self.ended:
            await self._ready.wait()
            if not self.ended:
                self._ready.clear()
            outputs, self._outputs = self._outputs, []
            if outputs:
                yield join_outputs(outputs)
        if self.error:
            raise self.error
