"""Holds each request's outputs until its reader takes them, and decides when to wake the reader.

A router can send only some 10,000 messages a second, but a message carries many tokens for nearly
the price of one. So the first and last outputs go at once, and the others merge on a timer.
"""

import asyncio
from collections.abc import AsyncIterator

from volery.protos.errors import failure
from volery.protos.outputs import Logprob, Output, join_outputs

MIN_FLUSH_S = 0.02
MAX_FLUSH_S = 0.15  # with the wait for a next token, a stream is flushed every 200 ms
FLUSHES_PER_S = 5000  # over all streams: the interval grows with their number


class FlushTimer:
    """One timer for all streams. It runs only while some have output waiting."""

    def __init__(self) -> None:
        self._due: set[asyncio.Event] = set()
        self._next_flush = 0.0

    def wake_soon(self, event: asyncio.Event) -> None:
        if not self._due:
            loop = asyncio.get_running_loop()
            loop.call_later(max(self._next_flush - loop.time(), MIN_FLUSH_S), self._flush)
        self._due.add(event)

    def _flush(self) -> None:
        interval = min(len(self._due) / FLUSHES_PER_S, MAX_FLUSH_S)
        self._next_flush = asyncio.get_running_loop().time() + interval
        for event in self._due:
            event.set()
        self._due.clear()


class Stream:
    """One request's outputs. A slow reader holds up nobody: its outputs merge while they wait."""

    def __init__(self, choices: int, timer: FlushTimer | None) -> None:
        """With no timer, the reader wakes only at the end."""
        self.choices_left = choices
        self.cached_tokens = 0  # the first choice's hit: the others also hit what it computes
        self._output_tokens = 0
        self.prompt_logprobs: list[Logprob] = []
        self._timer = timer
        self._outputs: list[Output] = []
        self._token_ids: list[int] = []  # of the first choice, after those in `_outputs`
        self._texts: list[str] = []
        self._started = False
        self.error: Exception | None = None
        self._ready = asyncio.Event()

    @property
    def output_tokens(self) -> int:
        return self._output_tokens + len(self._token_ids)

    @property
    def ended(self) -> bool:
        return not self.choices_left or self.error is not None

    def put_token(self, token_id: int, text: str) -> None:
        """The first choice goes on."""
        if self._timer and not self._texts:
            self._timer.wake_soon(self._ready)
        self._token_ids.append(token_id)
        self._texts.append(text)

    def put(self, output: Output) -> None:
        self._gather()
        if output.error:
            self.fail(failure(output.error, output.error_field))
            return
        if not output.index:
            self.cached_tokens = output.cached_tokens
            self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        self._outputs.append(output)
        self._output_tokens += len(output.token_ids)
        self.choices_left -= output.finish_reason is not None
        if self.ended or (self._timer and not self._started):
            self._started = True
            self._ready.set()
        elif self._timer:
            self._timer.wake_soon(self._ready)

    def fail(self, error: Exception) -> None:
        self._gather()
        self.error = error
        self._ready.set()

    async def __aiter__(self) -> AsyncIterator[list[Output]]:
        """What is new, joined by choice. A failure is raised after the output that came before."""
        while self._outputs or not self.ended:
            await self._ready.wait()
            if not self.ended:
                self._ready.clear()
            self._gather()
            outputs, self._outputs = self._outputs, []
            if outputs:
                yield join_outputs(outputs)
        if self.error:
            raise self.error

    def _gather(self) -> None:
        if self._texts:
            self._outputs.append(Output("", 0, "".join(self._texts), self._token_ids))
            self._output_tokens += len(self._texts)
            self._token_ids, self._texts = [], []
