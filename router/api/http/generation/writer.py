"""What every generating route shares: its prompts' way through the router."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import SamplingParams
from volery.router.accounts.billing import Batch, Caller
from volery.router.api.http.answers import Answer, Parts
from volery.router.api.http.batches import merged
from volery.router.api.http.generation.bodies import Generate
from volery.router.core import Generation, Prompt, Router
from volery.router.fitting import Fitting


class Piece(NamedTuple):
    number: int  # of the prompt
    generation: Generation
    outputs: list[Output]
    charge: Charge | None


class Writer(ABC):
    """Answers one HTTP request. Its constructor, and whatever it offloads, may run on another
    thread than the event loop's."""

    ID_PREFIX: str
    SHORTENS_ANSWER = False  # see Fitting

    def __init__(
        self, router: Router, body: Generate, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        self.id = f"{self.ID_PREFIX}{secrets.token_hex(12)}"
        self._model = router.models.find(body.model)
        self._model_name = body.model or self._model.name
        self._router, self._body, self._prompts, self._params = router, body, prompts, params
        kept, keeps_start = body.truncate_prompt_tokens, body.truncation_side == "right"
        self._fitting = Fitting(kept, keeps_start, self.SHORTENS_ANSWER or kept == -1)
        self._offload = router.buffers.offload

    def answer(self, caller: Caller) -> Answer:
        if self._body.stream:
            return Answer.events(self._events(caller), self._ending)
        return Answer.whole(lambda: self._whole(caller))

    @abstractmethod
    async def _whole(self, caller: Caller) -> Parts: ...

    @abstractmethod
    def _events(self, caller: Caller) -> AsyncGenerator[Parts, None]: ...

    @abstractmethod
    def _ending(self, error: Exception | None) -> Parts:
        """The last events of a stream that has begun."""

    def _pieces(self, caller: Caller, batch: Batch) -> AsyncGenerator[Piece, None]:
        if len(self._prompts) == 1:
            return self._pieces_of(0, self._prompts[0], caller._replace(batch=batch))
        return self._merged(caller, batch)

    async def _pieces_of(
        self, number: int, prompt: Prompt, caller: Caller
    ) -> AsyncGenerator[Piece, None]:
        body = self._body
        async with self._router.generate(
            body.model,
            prompt,
            self._params,
            caller,
            streaming=body.stream,
            cache_salt=body.cache_salt,
            fitting=self._fitting,
        ) as generation:
            async for outputs, charge in generation.pieces():
                yield Piece(number, generation, outputs, charge)

    async def _merged(self, caller: Caller, batch: Batch) -> AsyncGenerator[Piece, None]:
        """Every prompt is checked before any starts."""
        tenant = self._router.tenant(caller.api_key)
        prompts = await self._router.prepare(
            self._model, self._prompts, self._params, tenant, self._fitting
        )
        batch.prompt_tokens = sum(map(len, prompts))

        def part(number: int, own: Caller) -> AsyncGenerator[Piece, None]:
            return self._pieces_of(number, prompts[number], own)

        async with aclosing(merged(self._router, caller, batch, part)) as pieces:
            async for piece in pieces:
                yield piece
