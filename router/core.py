"""A request's way through the router, whichever interface it came by: check, tokenise, place."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from volery.protos.block_hash import cache_namespace
from volery.protos.errors import Unavailable
from volery.protos.frames import Request
from volery.protos.sampling import ModelLimits, SamplingParams, check_params, check_request
from volery.router.fleet import Fleet
from volery.router.placement import LeastLoaded
from volery.router.prompts import Message, PromptEncoder
from volery.router.streams import FlushTimer, Stream


class Chat(NamedTuple):
    messages: list[Message]


Prompt = str | list[int] | Chat


class Generation(NamedTuple):
    id: str
    worker: str
    prompt_tokens: int
    outputs: Stream


class Router:
    def __init__(self, model: str, encoder: PromptEncoder, fleet: Fleet) -> None:
        self.model = model
        self.fleet = fleet
        self._encoder = encoder
        self._namespace = cache_namespace(model)
        self._placement = LeastLoaded()
        self._timer = FlushTimer()
        prefix = secrets.token_hex(6)  # a worker may serve two routers at once
        self._ids = (f"{prefix}-{number}" for number in itertools.count())

    @asynccontextmanager
    async def generate(
        self, prompt: Prompt, params: SamplingParams, *, streaming: bool
    ) -> AsyncIterator[Generation]:
        """Start a request. Leaving the block, in whatever way, cancels what is left of it.

        Raises InvalidRequest or Unavailable on entry, before a worker has seen anything.
        """
        prompt_ids = await self._tokenise(prompt, params)
        check_request(prompt_ids, params, self._limits())

        length = len(prompt_ids) + (params.max_tokens or 1)
        fitting = [link for link in self.fleet.links if length <= link.about.limits.max_length]
        link = self._placement.place(fitting)
        request = Request(next(self._ids), prompt_ids, params, self._namespace)
        stream = Stream(params.n, self._timer if streaming else None)
        link.submit(request, stream)
        try:
            yield Generation(request.id, link.id, len(prompt_ids), stream)
        finally:
            link.cancel(request.id)

    async def _tokenise(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        """The cheap refusals come first, and the work happens off the event loop."""
        if isinstance(prompt, list):
            return prompt
        limits = self._limits()
        check_params(params, limits.vocab_size)
        if isinstance(prompt, str):
            self._encoder.check_size(len(prompt), limits)
            return await asyncio.to_thread(self._encoder.text, prompt)
        self._encoder.check_size(sum(len(m.role) + len(m.content) for m in prompt.messages), limits)
        return await asyncio.to_thread(self._encoder.chat, prompt.messages)

    def _limits(self) -> ModelLimits:
        """Those of the roomiest worker: pools differ if devices do."""
        if not self.fleet.links:
            raise Unavailable("no worker is ready")
        return max((link.about.limits for link in self.fleet.links), key=lambda x: x.max_length)
