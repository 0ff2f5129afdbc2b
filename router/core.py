"""A request's way through the router, whichever interface it came by: bid, place, charge."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from volery.protos.block_hash import cache_namespace, reusable_hashes
from volery.protos.errors import InvalidRequest, NotFound, Unavailable, did_you_mean
from volery.protos.frames import Request, Run
from volery.protos.money import Charge
from volery.protos.outputs import Output
from volery.protos.pipeline.inputs import check_inputs
from volery.protos.pipeline.messages import CatalogueState, PipelineResult
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.sampling import ModelLimits, SamplingParams, check_params, check_prompt
from volery.router.accounts.bank import Bank
from volery.router.accounts.records import Usage
from volery.router.accounts.tab import Offer, Tab
from volery.router.desk import Ticket
from volery.router.fleet import Fleet
from volery.router.prompts import Chat, PromptEncoder
from volery.router.streams import FlushTimer, Stream

MAX_REQUEST_BYTES = 32 << 20
MAX_SALT_CHARACTERS = 1024
_CHARACTERS_PER_TOKEN = 4
_SHORT_CHARACTERS = 400


Prompt = str | list[int] | Chat


class Generation(NamedTuple):
    id: str
    worker: str
    prompt_ids: list[int]
    outputs: Stream
    tab: Tab

    async def pieces(self) -> AsyncIterator[tuple[list[Output], Charge | None]]:
        """What is new, joined by choice. The last piece waits for the charge, and carries it."""
        async for outputs in self.outputs:
            if self.outputs.choices_left:
                yield outputs, None
            else:
                self.tally()
                yield outputs, await self.tab.settle()

    def tally(self) -> None:
        stream = self.outputs
        self.tab.failed = stream.error is not None
        if stream.output_tokens:
            prompt_tokens = len(self.prompt_ids)
            self.tab.used = Usage(1, prompt_tokens, stream.cached_tokens, stream.output_tokens)


class Router:
    def __init__(
        self,
        model: str,
        encoder: PromptEncoder,
        fleet: Fleet,
        bank: Bank,
        pipelines: Sequence[PipelineSpec] = (),
    ) -> None:
        self.model = model
        self.pipelines = {spec.name: spec for spec in pipelines}
        self.fleet, self.bank = fleet, bank
        self.encoder = encoder
        self._timer = FlushTimer()
        prefix = secrets.token_hex(6)  # a worker may serve two routers at once
        self._ids = (f"{prefix}-{number}" for number in itertools.count())

    @asynccontextmanager
    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams,
        offer: Offer,
        *,
        streaming: bool,
        cache_salt: str = "",
    ) -> AsyncIterator[Generation]:
        """Wait for a request's round. Leaving the block, in any way, cancels what is left of it.

        A refusal is raised on entry, before a worker has seen anything.
        """
        with Tab(self.bank, offer, request_id := next(self._ids), self.model) as tab:
            if len(cache_salt) > MAX_SALT_CHARACTERS:
                raise InvalidRequest("cache_salt", f"is over {MAX_SALT_CHARACTERS} characters")
            prompt_ids = await self.prepare(prompt, params)
            form = self.encoder.form(prompt, prompt_ids) if isinstance(prompt, Chat) else None

            namespace = cache_namespace(self.model, tab.cache_owner, cache_salt)
            ticket = self._ticket(prompt_ids, params, namespace)
            tab.place_bid(ticket, (prompt_ids, params))
            async with self.fleet.turn(ticket) as link:
                tab.leave_queue()
                placed = ticket.ordered, ticket.pinned_blocks
                request = Request(request_id, prompt_ids, params, namespace, *placed, form)
                stream = Stream(params.n, self._timer if streaming else None)
                link.submit(request, stream, ticket)
                generation = Generation(request_id, link.id, prompt_ids, stream, tab)
                try:
                    yield generation
                finally:
                    link.cancel(request_id)
                    generation.tally()

    def check_model(self, name: str) -> None:
        if name and name != self.model:
            raise NotFound(f"model: this cluster serves {self.model!r}, not {name[:200]!r}")

    async def prepare(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        """The prompt's ids, if a worker can serve it. The cheap refusals come first."""
        limits = self.limits()
        if not limits.kv_tokens:
            raise InvalidRequest("model", "the workers run pipelines only (pipelines_only)")
        check_params(params, limits.vocab_size)
        prompt_ids = prompt if isinstance(prompt, list) else await self.tokenise(prompt)
        check_prompt(prompt_ids, params, limits)
        return prompt_ids

    async def tokenise(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """The work happens off the event loop, unless a change of thread would cost more."""
        if isinstance(prompt, str):
            size, work = len(prompt), partial(self.encoder.text, prompt, add_special_tokens)
        else:
            size, work = prompt.characters(), partial(self.encoder.chat, prompt)
        if (limits := self.limits()).kv_tokens:
            self.encoder.check_size(size, limits)
        return work() if size <= _SHORT_CHARACTERS else await asyncio.to_thread(work)

    def limits(self) -> ModelLimits:
        """Those of the roomiest worker: pools differ if devices do."""
        if not self.fleet.links:
            raise Unavailable("no worker is ready")
        return max((link.about.limits for link in self.fleet.links), key=lambda x: x.max_length)

    async def run(self, pipeline: str, inputs: Mapping[str, Any], offer: Offer) -> PipelineResult:
        """Names, types and list lengths are checked here. The worker counts the tokens."""
        with Tab(self.bank, offer, request_id := next(self._ids), self.model) as tab:
            spec = self.spec(pipeline)
            checked = check_inputs(inputs, spec.inputs, spec.types)
            ticket = Ticket(prompt_tokens=_guess_tokens(list(checked.values())), pipeline=pipeline)
            tab.place_bid(ticket, (pipeline, checked))
            async with self.fleet.turn(ticket) as link:
                tab.leave_queue()
                result = await link.run(Run(request_id, pipeline, checked, ticket.ordered), ticket)
            tab.used = Usage(1, result.tokens)
            result.charge = await tab.settle()
            return result

    async def replace_catalogue(
        self, pipeline: str, catalogue: str, file_name: str, content: bytes
    ) -> tuple[str, CatalogueState]:
        """`catalogue` may be empty if the pipeline has just one. Returns its name and new state."""
        names = list(self.spec(pipeline).catalogues)
        if not catalogue and len(names) == 1:
            catalogue = names[0]
        if catalogue not in names:
            raise NotFound(
                f"catalogue: {pipeline} has {', '.join(names) or 'none'}, not {catalogue!r}"
            )
        return catalogue, await self.fleet.catalogues.replace(
            (pipeline, catalogue), file_name, content
        )

    def _ticket(self, ids: list[int], params: SamplingParams, namespace: bytes) -> Ticket:
        ticket = Ticket(prompt_tokens=len(ids), max_tokens=params.max_tokens, choices=params.n)
        if params.prompt_logprobs is None:  # else it is computed afresh, wherever it goes
            ticket.block_size = max(link.about.block_size for link in self.fleet.links)
            ticket.hashes = reusable_hashes(namespace, ids, ticket.block_size)
        return ticket

    def spec(self, name: str) -> PipelineSpec:
        if name not in self.pipelines:
            served = f"; the cluster has {', '.join(self.pipelines) or 'none'}"
            hint = did_you_mean(name, self.pipelines) or served
            raise NotFound(f"pipeline: none is called {name[:100]!r}{hint}")
        return self.pipelines[name]


def _guess_tokens(value: Any) -> int:
    """The size of a pipeline's inputs. Only the worker tokenises them."""
    if isinstance(value, list):
        return sum(map(_guess_tokens, value))
    return len(value) // _CHARACTERS_PER_TOKEN + 1 if isinstance(value, str) else 1
