"""Holds each request's outputs until its reader takes them, and decides when to wake the reader.

A router can send only some 10,000 messages a second, but a message carries many tokens for nearly
the price of one. So the first and last outputs go at once, and the others merge on a timer.
"""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator

from volery.protos.errors import Exhausted, InvalidRequest, failure
from volery.protos.outputs import FinishReason, Logprob, Output, join_outputs

MAX_UNREAD = 1 << 20  # for one request, streamed or not
MIN_FLUSH_S = 0.02
MAX_FLUSH_S = 0.12  # with the wait for a next token and its turn, under 200 ms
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
        self._history = [array("i") for _ in range(choices)]  # but for `_token_ids`
        self.finished: dict[int, FinishReason] = {}  # by choice
        self.first_token_at = self.waited_s = 0.0  # on the monotonic clock; in the worker's queue
        self._unread = 0  # tokens and logprobs in `_outputs`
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
        return sum(map(len, self._history)) + len(self._token_ids)

    @property
    def ended(self) -> bool:
        return not self.choices_left or self.error is not None

    def longest(self) -> int:
        """Of the choices that go on."""
        self._gather()
        return max(
            (len(x) for i, x in enumerate(self._history) if i not in self.finished), default=0
        )

    def so_far(self) -> list[list[int] | None]:
        """For Request.resumed."""
        self._gather()
        if not self.output_tokens:
            return []
        return [None if i in self.finished else x.tolist() for i, x in enumerate(self._history)]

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
        if not (output.index or self._history[0]):
            self.cached_tokens, self.prompt_logprobs = output.cached_tokens, output.prompt_logprobs
        if not self.first_token_at:
            self.first_token_at, self.waited_s = time.monotonic(), output.waited_s
        self._keep(output)
        if output.finish_reason:
            self.finished[output.index] = output.finish_reason
            self.choices_left -= 1
        if self._unread > MAX_UNREAD and self.choices_left:
            self._outputs = []
            size = f"over {MAX_UNREAD:,} tokens and logprobs"
            whole = InvalidRequest("max_tokens", f"the answer has {size}; stream it")
            self.fail(Exhausted(f"{size} wait to be read") if self._timer else whole)
        elif self.ended or (self._timer and not self._started):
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
            outputs, self._outputs, self._unread = self._outputs, [], 0
            if outputs:
                yield join_outputs(outputs)
        if self.error:
            raise self.error

    def _gather(self) -> None:
        if self._texts:
            self._keep(Output("", 0, "".join(self._texts), self._token_ids))
            self._token_ids, self._texts = [], []

    def _keep(self, output: Output) -> None:
        self._history[output.index].extend(output.token_ids)
        self._outputs.append(output)
        self._unread += len(output.token_ids) + sum(len(x.top) for x in output.logprobs)
