"""Holds each request's outputs until its reader takes them, and decides when to wake the reader.

A router can send only some 10,000 messages a second, but a message carries many tokens for nearly
the price of one. So the first and last outputs go at once, and the others merge on a timer.
"""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from volery.protos.api.errors import Exhausted, InvalidRequest, failure
from volery.protos.api.outputs import FinishReason, Output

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


@dataclass(slots=True)
class _Choice:
    """All of its tokens, and what is unread of the rest. No object is kept for each token, as the
    garbage collector would have to walk them."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    num_read: int = 0
    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    logprobs: bytearray = field(default_factory=bytearray)


class Stream:
    """One request's outputs. A slow reader holds up nobody: its outputs merge while they wait.

    Logprobs stay packed, for the reader to unpack where it holds up nobody either.
    """

    def __init__(self, choices: int, timer: FlushTimer | None, top_logprobs: int = 0) -> None:
        """With no timer, the reader wakes only at the end."""
        self.choices_left = choices
        self.output_tokens = self.reasoning_tokens = self.resumed_tokens = 0
        self.cached_tokens = 0  # the first choice's hit: the others also hit what it computes
        self.packed_prompt_logprobs = b""
        self.finished: dict[int, FinishReason] = {}  # by choice
        self.stop_string = ""  # that ended the latest of those
        self.first_token_at = self.waited_s = 0.0  # on the monotonic clock; in the worker's queue
        self.error: Exception | None = None
        self._choices = [_Choice() for _ in range(choices)]
        self._unread_tokens, self._most_unread_tokens = 0, MAX_UNREAD // (1 + top_logprobs)
        self._timer = timer
        self._ready = asyncio.Event()

    @property
    def ended(self) -> bool:
        return not self.choices_left or self.error is not None

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(len(x.token_ids) for x in self._choices)

    def resume(self, resumed: Sequence[Sequence[int] | None]) -> None:
        """Takes on what its reader has had from another router, in the form of `so_far`."""
        for index, token_ids in enumerate(resumed):
            if token_ids is None:
                self.finished[index] = "stop"
                self.choices_left -= 1
            else:
                self._choices[index] = _Choice(array("i", token_ids), len(token_ids))
                self.resumed_tokens += len(token_ids)

    def longest(self) -> int:
        """Of the choices that go on."""
        going_on = (x for i, x in enumerate(self._choices) if i not in self.finished)
        return max((len(x.token_ids) for x in going_on), default=0)

    def so_far(self) -> list[list[int] | None]:
        """For Request.resumed."""
        if not (self.output_tokens or self.resumed_tokens or self.finished):
            return []
        numbered = enumerate(self._choices)
        return [None if i in self.finished else x.token_ids.tolist() for i, x in numbered]

    def put_token(self, token_id: int, text: str) -> None:
        """The first choice goes on."""
        if self._timer and not self._unread_tokens:
            self._timer.wake_soon(self._ready)
        choice = self._choices[0]
        choice.token_ids.append(token_id)
        choice.texts.append(text)
        self.output_tokens += 1
        self._unread_tokens += 1

    def put(self, output: Output) -> None:
        if output.error:
            self.fail(failure(output.error, output.error_field))
            return
        choice, is_first = self._choices[output.index], not self.first_token_at
        if not (output.index or choice.token_ids):
            self.cached_tokens = output.cached_tokens
            self.packed_prompt_logprobs = output.packed_prompt_logprobs
        if is_first:
            self.first_token_at, self.waited_s = time.monotonic(), output.waited_s
        choice.token_ids.extend(output.token_ids)
        choice.texts.append(output.text)
        choice.reasonings.append(output.reasoning)
        choice.logprobs += output.packed_logprobs
        self.output_tokens += len(output.token_ids)
        if output.reasoning:  # tokens that add no text, such as parts of a character, count too
            self.reasoning_tokens = self.output_tokens
        self._unread_tokens += len(output.token_ids)
        if output.finish_reason:
            self.finished[output.index] = output.finish_reason
            self.stop_string = output.stop_string
            self.choices_left -= 1
        if self._unread_tokens > self._most_unread_tokens and self.choices_left:
            self._overflow()
        elif self.ended or (self._timer and is_first):
            self._ready.set()
        elif self._timer:
            self._timer.wake_soon(self._ready)

    def fail(self, error: Exception) -> None:
        self.error = error
        self._ready.set()

    async def __aiter__(self) -> AsyncIterator[list[Output]]:
        """What is new, joined by choice. A failure is raised after the output that came before."""
        while self._unread_tokens or not self.ended:
            await self._ready.wait()
            if not self.ended:
                self._ready.clear()
            if self._unread_tokens:
                self._unread_tokens = 0
                yield [self._read(i) for i, choice in enumerate(self._choices) if choice.texts]
        if self.error:
            raise self.error

    def _read(self, index: int) -> Output:
        choice = self._choices[index]
        self._choices[index] = _Choice(choice.token_ids, len(choice.token_ids))
        opens = not (index or choice.num_read)
        return Output(
            "",
            index,
            "".join(choice.texts),
            choice.token_ids[choice.num_read :].tolist(),
            self.finished.get(index),
            reasoning="".join(choice.reasonings),
            packed_logprobs=bytes(choice.logprobs),
            packed_prompt_logprobs=self.packed_prompt_logprobs if opens else b"",
        )

    def _overflow(self) -> None:
        self._choices, self._unread_tokens = [_Choice(x.token_ids) for x in self._choices], 0
        size = f"over {MAX_UNREAD:,} tokens and logprobs"
        whole = InvalidRequest("max_tokens", f"the answer has {size}; stream it")
        self.fail(Exhausted(f"{size} wait to be read") if self._timer else whole)
