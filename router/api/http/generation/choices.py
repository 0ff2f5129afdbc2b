"""The replies of completions and chat: a list of choices, with their usage and charges."""

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

import orjson

from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import SamplingParams
from volery.router.accounts.billing import Batch, Caller
from volery.router.api.http.answers import Parts, as_event, check_reply_size, json_parts
from volery.router.api.http.batches import charges_json
from volery.router.api.http.errors import Json, describe
from volery.router.api.http.generation.bodies import Generate
from volery.router.api.http.generation.writer import Writer
from volery.router.core import Generation, Prompt, Router


class ChoiceWriter(Writer):
    """A subclass writes the choices."""

    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self, router: Router, body: Generate, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        super().__init__(router, body, prompts, params)
        self._head = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": self._model_name,
        }
        self._charges: list[Charge | None] = [None] * len(prompts)
        self._counted: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._output_tokens = self._reply_bytes = 0

    @abstractmethod
    def choice(self, number: int, generation: Generation, output: Output) -> Json:
        """What is new of one choice of the prompt with this number. It may change `output`."""

    def work_bytes(self, generation: Generation, output: Output) -> int:
        """About how much `choice` has to go through."""
        return output.size

    async def _whole(self, caller: Caller) -> Parts:
        choices: dict[int, bytes] = {}
        with Batch(len(self._prompts), pays_at_end=True) as batch:
            async with aclosing(self._pieces(caller, batch)) as pieces:
                async for piece in pieces:
                    choices |= await self._choices(*piece)
            charges = charges_json(await batch.settle())
        fields = self._head | {"usage": self._usage()} | charges
        return json_parts(fields, "choices", map(choices.__getitem__, range(len(choices))))

    async def _events(self, caller: Caller) -> AsyncGenerator[Parts, None]:
        options, unpaid = self._body.stream_options, len(self._prompts)
        with Batch(len(self._prompts), pays_at_end=False) as batch:
            async with aclosing(self._pieces(caller, batch)) as pieces:
                async for piece in pieces:
                    self._reply_bytes = 0
                    choices = (await self._choices(*piece)).values()
                    events = [self._head | {"choices": [orjson.Fragment(x)]} for x in choices]
                    if options.include_usage:
                        usage = self._usage() if options.continuous_usage_stats else None
                        events = [event | {"usage": usage} for event in events]
                    if not (unpaid := unpaid - bool(piece.charge)):
                        if options.include_usage:
                            events.append(self._head | {"choices": [], "usage": self._usage()})
                        events[-1] |= charges_json(self._charges)
                    yield await self._offload.run(
                        self._reply_bytes, partial(list, map(as_event, events))
                    )

    def _ending(self, error: Exception | None) -> Parts:
        return [*([as_event(describe(error)[1])] if error else []), b"data: [DONE]\n\n"]

    async def _choices(
        self, number: int, generation: Generation, outputs: list[Output], charge: Charge | None
    ) -> dict[int, bytes]:
        """Serialised, by index."""
        if number not in self._counted:
            self._counted.add(number)
            self._prompt_tokens += len(generation.prompt_ids)
        if charge:
            self._charges[number] = charge
            self._cached_tokens += generation.outputs.cached_tokens
        size = sum(self.work_bytes(generation, output) for output in outputs)
        return await self._offload.run(size, partial(self._serialised, number, generation, outputs))

    def _serialised(
        self, number: int, generation: Generation, outputs: list[Output]
    ) -> dict[int, bytes]:
        choices = {}
        for output in outputs:
            choice = self.choice(number, generation, output)
            choice["index"] = index = number * self._params.n + output.index
            if self._body.return_token_ids:
                choice["token_ids"] = output.token_ids
            self._output_tokens += len(output.token_ids)
            choices[index] = orjson.dumps(choice)
            self._reply_bytes += len(choices[index])
            check_reply_size(self._reply_bytes)
        return choices

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
