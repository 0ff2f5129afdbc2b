"""A reply as a list of blocks: reasoning, text and calls, each begun, grown and ended in turn.

OpenAI's Responses calls them items, and Anthropic content blocks. Both stream an event for each of
those steps, and a subclass says which.
"""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.router.accounts.billing import Batch, Caller
from volery.router.accounts.records import Usage
from volery.router.api.http.answers import Parts, as_named_event
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.bodies import ChatBody
from volery.router.api.http.generation.turn import Turn
from volery.router.api.http.generation.writer import Piece, Writer
from volery.router.core import Generation, Router
from volery.router.streams import MAX_UNREAD

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: Kind
    number: int
    call_id: str = ""
    name: str = ""  # of a call's function
    texts: list[str] = field(default_factory=list)  # a call's are its arguments
    packed_logprobs: bytearray = field(default_factory=bytearray)
    is_cut: bool = False  # the reply ended within it

    @property
    def text(self) -> str:
        return "".join(self.texts)


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """An error about a field of chat's gets the name that the caller used."""
    try:
        yield
    except InvalidRequest as error:
        if name := names.get(error.field.partition("[")[0]):
            raise InvalidRequest(name, error.problem) from None
        raise


class BlockWriter(Writer):
    FIELD_NAMES: ClassVar[Mapping[str, str]]  # for `renaming`

    def __init__(self, router: Router, body: ChatBody) -> None:
        self._turn = turn = Turn(router.models.find(body.model), body)
        super().__init__(router, body, [turn.chat], turn.params)
        self._shows_reasoning = body.reasoning_effort != "none"  # some models reason regardless
        self._blocks: list[Block] = []
        self._used, self._reasoning_tokens = Usage(), 0
        self._finish_reason: str | None = None
        self._stop_string = ""
        self._charge: Charge | None = None
        self._size = 0  # about how many bytes the reply has so far
        self._packed_logprobs = bytearray()  # of the tokens since the last text

    @abstractmethod
    def _opened(self) -> Iterable[Json]:
        """Each of these four gives a stream's events."""

    @abstractmethod
    def _begun(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str, packed_logprobs: bytes) -> Iterable[Json]: ...

    @abstractmethod
    def _ended(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    async def _closed(self) -> Parts:
        """The whole reply, or a stream's last events."""

    async def _whole(self, caller: Caller) -> Parts:
        with renaming(self.FIELD_NAMES), Batch(1, pays_at_end=True) as batch:
            async with aclosing(self._pieces(caller, batch)) as pieces:
                async for piece in pieces:
                    await self._take(piece)
            (self._charge,) = await batch.settle()
        return await self._closed()

    async def _events(self, caller: Caller) -> AsyncGenerator[Parts, None]:
        with renaming(self.FIELD_NAMES), Batch(1, pays_at_end=False) as batch:
            async with aclosing(self._pieces(caller, batch)) as pieces:
                async for piece in pieces:
                    self._charge = piece.charge
                    yield await self._take(piece)
        yield await self._closed()

    async def _take(self, piece: Piece) -> Parts:
        (output,), stream = piece.outputs, piece.generation.outputs
        is_first, prompt_tokens = not self._used.requests, len(piece.generation.prompt_ids)
        self._used = Usage(1, prompt_tokens, stream.cached_tokens, stream.output_tokens)
        self._reasoning_tokens = stream.reasoning_tokens
        top = self._params.logprobs
        if top is not None and stream.output_tokens * (1 + top) > MAX_UNREAD:  # all are kept
            raise InvalidRequest("top_logprobs", f"the answer has over {MAX_UNREAD:,} logprobs")
        self._size += output.size
        work = partial(self._written, piece.generation, output, is_first)
        # Whichever piece ends a block repeats all of it.
        return await self._offload.run(self._size + self._turn.work_bytes(output), work)

    def _written(self, generation: Generation, output: Output, is_first: bool) -> Parts:
        events = list(self._opened()) if is_first and self._body.stream else []
        for step in self._steps(generation, output):
            if self._body.stream:
                events += step
        return list(map(as_named_event, events))

    def _steps(self, generation: Generation, output: Output) -> Iterator[Iterable[Json]]:
        """Changes the blocks, and gives each change's events, which are made only if read."""
        delta = self._turn.delta(generation, output)
        going_on = [x for x in delta.calls if "id" not in x]
        self._packed_logprobs += output.packed_logprobs
        for call in going_on:
            block = next(x for x in reversed(self._blocks) if x.kind == "call")
            events = self._grow(block, call["function"]["arguments"])
            yield events if block is self._blocks[-1] else ()  # else its stream has ended
        reasoning = output.reasoning if self._shows_reasoning else ""
        texts: dict[Kind, str] = {"reasoning": reasoning, "text": delta.content}
        for kind, text in texts.items():
            if text:
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._begin(kind)
                yield self._grow(self._blocks[-1], text)
        for call in delta.calls[len(going_on) :]:
            yield from self._begin("call", call["id"], call["function"]["name"])
            yield self._grow(self._blocks[-1], call["function"]["arguments"])
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            self._stop_string = generation.outputs.stop_string
            if not self._blocks:
                yield from self._begin("text")
            last = self._blocks[-1]
            is_open_call = last.kind == "call" and delta.finish_reason != "tool_calls"
            last.is_cut = is_open_call or delta.finish_reason == "length"
            yield self._grow(last, "")
            yield self._ended(last)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Iterable[Json]]:
        if self._blocks:
            yield self._ended(self._blocks[-1])
        self._blocks.append(block := Block(kind, len(self._blocks), call_id, name))
        yield self._begun(block)

    def _grow(self, block: Block, text: str) -> Iterable[Json]:
        packed = b""
        if block.kind == "text":
            packed, self._packed_logprobs = bytes(self._packed_logprobs), bytearray()
        block.texts.append(text)
        block.packed_logprobs += packed
        return self._grown(block, text, packed) if text or packed else ()
