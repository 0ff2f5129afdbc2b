"""What completions and chat share: parameters, a batch of prompts, usage, and the two replies."""

import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

import orjson

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import SamplingParams
from volery.router.accounts.billing import Batch, Caller
from volery.router.api.http.answers import Answer, Parts, as_event, check_reply_size, json_parts
from volery.router.api.http.batches import merged
from volery.router.api.http.bodies import MAX_BATCH, PLAIN_PARAMETERS, Generate, StructuredOutputs
from volery.router.api.http.errors import Json
from volery.router.core import Generation, Prompt, Router


class Piece(NamedTuple):
    number: int  # of the prompt
    generation: Generation
    outputs: list[Output]
    charge: Charge | None


def sampling_params(body: Generate, defaults: Mapping[str, Any], **more: Any) -> SamplingParams:
    """`defaults` are the model's, for what the body leaves out."""
    if not all(re.fullmatch("-?[0-9]{1,10}", key) for key in body.logit_bias):
        raise InvalidRequest("logit_bias", "its keys must be token ids")
    bias = {int(key): amount for key, amount in body.logit_bias.items()}
    same = {name: getattr(body, name) for name in PLAIN_PARAMETERS}
    same |= {name: x for name, x in defaults.items() if name not in body.model_fields_set}
    return SamplingParams(logit_bias=bias, **same | _constraint(body) | more)


def as_batch(name: str, given: str | list[Any]) -> list[Any]:
    """One text or list of token ids, or a list of those."""
    if isinstance(given, str) or not given or isinstance(given[0], int):
        return [given]
    if len(given) > MAX_BATCH:
        raise InvalidRequest(name, f"has {len(given)} entries; the limit is {MAX_BATCH}")
    return given


def charges_json(charges: Sequence[Charge | None]) -> Json:
    """A batch is several requests, each with its own round."""
    return {"charge": charges[0]} if len(charges) == 1 else {"charges": charges}


class Writer(ABC):
    """Answers one HTTP request. A subclass writes the choices.

    Both the constructor and `choice` may run on another thread than the event loop's.
    """

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self, router: Router, body: Generate, prompts: Sequence[Prompt], params: SamplingParams
    ) -> None:
        self._model = router.models.find(body.model)
        self._router, self._body, self._prompts, self._params = router, body, prompts, params
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": body.model or self._model.name,
        }
        self._charges: list[Charge | None] = [None] * len(prompts)
        self._counted: set[int] = set()
        self._prompt_tokens = self._cached_tokens = self._output_tokens = self._reply_bytes = 0
        self._offload = router.buffers.offload

    def answer(self, caller: Caller) -> Answer:
        caller = caller._replace(request_id=caller.request_id or str(self._head["id"]))
        if self._body.stream:
            return Answer.events(self._events(caller))
        return Answer.whole(lambda: self._whole(caller))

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
        ) as generation:
            async for outputs, charge in generation.pieces():
                yield Piece(number, generation, outputs, charge)

    async def _merged(self, caller: Caller, batch: Batch) -> AsyncGenerator[Piece, None]:
        """Every prompt is checked before any starts."""
        tenant = self._router.tenant(caller.api_key)
        prompts = await self._router.prepare(self._model, self._prompts, self._params, tenant)

        def part(number: int, own: Caller) -> AsyncGenerator[Piece, None]:
            return self._pieces_of(number, prompts[number], own)

        async with aclosing(merged(self._router, caller, batch, part)) as pieces:
            async for piece in pieces:
                yield piece


def _constraint(body: Generate) -> Json:
    """OpenAI's way to ask for structured output, and vLLM's two."""
    asked, outputs = body.response_format, body.structured_outputs or StructuredOutputs()
    if asked and (asked.type == "json_schema") != bool(asked.json_schema):
        raise InvalidRequest("response_format", "has json_schema exactly if that is its type")
    offered = [
        ("json_schema", asked and asked.json_schema and asked.json_schema.schema_),
        ("json_object", (asked and asked.type == "json_object") or outputs.json_object or None),
        *(("json_schema", x) for x in (outputs.json_, body.guided_json)),
        *(("regex", x) for x in (outputs.regex, body.guided_regex)),
        *(("choice", x) for x in (outputs.choice, body.guided_choice)),
    ]
    if len(given := [(name, x) for name, x in offered if x is not None]) > 1:
        raise InvalidRequest("response_format", "give only one kind of structured output")
    return dict(given)
