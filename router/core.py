"""A request's way through the router, whichever interface it came by: bid, place, charge."""

import asyncio
import itertools
import secrets
import time
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from volery.common.text.chats import Chat
from volery.protos.api.errors import Exhausted, InvalidRequest, NotFound, Unavailable, did_you_mean
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import ModelLimits, SamplingParams, check_params, check_prompt
from volery.protos.pipeline.inputs import check_inputs
from volery.protos.pipeline.messages import CatalogueState, PipelineResult
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.block_hash import cache_namespace, reusable_hashes
from volery.protos.wire.frames import Request, Run
from volery.router.accounts.bank import Bank
from volery.router.accounts.billing import Caller, RequestBilling
from volery.router.accounts.records import Usage
from volery.router.fleet.failover import Failover
from volery.router.fleet.fleet import Fleet
from volery.router.fleet.link import WorkerLink
from volery.router.limits.buffers import Buffers
from volery.router.limits.offload import Offload
from volery.router.limits.quotas import MAX_OPEN_REQUESTS, MAX_UNTOKENISED_CHARACTERS, Quota
from volery.router.prompts import PromptEncoder
from volery.router.scheduling.worker_view import Ticket
from volery.router.streams import MAX_UNREAD, FlushTimer, Stream

MAX_SALT_CHARACTERS = 1024
_CHARACTERS_PER_TOKEN = 4
_BYTES_PER_TOKEN = 4  # a token costs about as much to check as so many bytes do to parse


class CheckedIds(array):  # type: ignore[type-arg]
    """A prompt that `Router.prepare` has found sound, with the parameters that it was given."""


Prompt = str | Sequence[int] | Chat


@dataclass
class Generation:
    id: str
    prompt_ids: list[int]
    outputs: Stream
    billing: RequestBilling
    worker: str = ""  # the latest

    async def pieces(self) -> AsyncIterator[tuple[list[Output], Charge | None]]:
        """What is new, joined by choice. The last piece waits for the charge, and carries it."""
        async for outputs in self.outputs:
            if self.outputs.choices_left or self.outputs.error:
                yield outputs, None
            else:
                self.tally()
                yield outputs, await self.billing.settle()

    def tally(self) -> None:
        stream = self.outputs
        self.billing.failed = not isinstance(stream.error, Exhausted | None)
        if stream.output_tokens:
            prompt_tokens = len(self.prompt_ids)
            self.billing.used = Usage(1, prompt_tokens, stream.cached_tokens, stream.output_tokens)


@dataclass(slots=True)
class RequestRecord:
    """What became of a request, for the metrics and the log. Times are on the monotonic clock."""

    id: str
    label: str  # the client's own id
    began: float
    ended: float = 0
    error: type[BaseException] | None = None
    billing: RequestBilling | None = None
    worker: str = ""
    stream: Stream | None = None
    pipeline: str = ""
    timings: Mapping[str, float] = field(default_factory=dict)


class Router:
    def __init__(
        self,
        model: str,
        encoder: PromptEncoder,
        fleet: Fleet,
        bank: Bank,
        pipelines: Sequence[PipelineSpec] = (),
    ) -> None:
        self.model, self.encoder = model, encoder
        self.pipelines = {spec.name: spec for spec in pipelines}
        self.fleet, self.bank, self.failover = fleet, bank, Failover(fleet)
        share = fleet.dispatcher.options.tenant_share
        self.open = Quota("open requests", MAX_OPEN_REQUESTS, share)
        self._untokenised = Quota("characters to tokenise", MAX_UNTOKENISED_CHARACTERS, share)
        self._tokenising = Offload("tokenising", small=400, large=100_000, threads=None)
        self.buffers = Buffers(share)
        self._timer = FlushTimer()
        self.on_end: Callable[[RequestRecord], object] = id
        prefix = secrets.token_hex(6)  # a worker may serve two routers at once
        self._ids = (f"{prefix}-{number}" for number in itertools.count())

    @asynccontextmanager
    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams,
        caller: Caller,
        *,
        streaming: bool,
        cache_salt: str = "",
    ) -> AsyncIterator[Generation]:
        """Leaving the block, in any way, cancels what is left of the request.

        A refusal is raised on entry, or else in place of the first piece.
        """
        with self._opened(caller) as (billing, record):
            if len(cache_salt) > MAX_SALT_CHARACTERS:
                raise InvalidRequest("cache_salt", f"is over {MAX_SALT_CHARACTERS} characters")
            if isinstance(prompt, str | Chat):  # spare a full router the tokenising
                guess = len(prompt) // _CHARACTERS_PER_TOKEN
                self.fleet.dispatcher.check_room(billing.tenant, billing.highest_bid, guess)
            if isinstance(prompt, CheckedIds):
                prompt_ids = prompt.tolist()
            else:
                prompt_ids = (await self.prepare([prompt], params, billing.tenant))[0].tolist()
            form = self.encoder.form(prompt, prompt_ids) if isinstance(prompt, Chat) else None

            namespace = cache_namespace(self.model, billing.cache_owner, cache_salt)
            ticket = await self.buffers.offload.run(
                len(prompt_ids), partial(self._ticket, prompt_ids, params, namespace)
            )
            billing.place_bid(ticket, (prompt_ids, params))
            timer = self._timer if streaming else None
            record.stream = stream = Stream(params.n, timer, params.logprobs or 0)
            generation = Generation(record.id, prompt_ids, stream, billing)
            request = Request(
                record.id,
                prompt_ids,
                params,
                namespace,
                form=form,
                tenant=billing.tenant,
                batch=ticket.batch,
            )
            serving = asyncio.create_task(self._serve(request, ticket, generation))
            try:
                yield generation
            finally:
                if not stream.ended:  # else it is about to return, and has nothing to cancel
                    serving.cancel()
                generation.tally()
                record.worker = generation.worker

    def tenant(self, api_key: str) -> str:
        account = self.bank.authenticate(api_key)
        return account.tenant.name if account else ""

    def places(self, caller: Caller) -> asyncio.Semaphore:
        """For the requests of one batch, so that they do not fail on the tenant's own cap."""
        account = self.bank.authenticate(caller.api_key)
        return asyncio.Semaphore(
            (account and account.tenant.terms.max_running) or MAX_OPEN_REQUESTS
        )

    def check_model(self, name: str) -> None:
        if name and name != self.model:
            raise NotFound(f"model: this cluster serves {self.model!r}, not {name[:200]!r}")

    async def prepare(
        self, prompts: Sequence[Prompt], params: SamplingParams, tenant: str = ""
    ) -> list[CheckedIds]:
        """Their ids, if a worker can serve every one. The cheap refusals come first."""
        with self._untokenised.holding(tenant, sum(map(len, prompts))):
            limits = await self.fleet.limits()
        if not limits.kv_tokens:
            raise InvalidRequest("model", "the workers run pipelines only (pipelines_only)")
        offload = self.buffers.offload
        checked: list[CheckedIds] = []
        await offload.run(params.size, partial(check_params, params, limits.vocab_size))
        for ids in prompts:
            if checked:
                await asyncio.sleep(0)
            if isinstance(ids, str | Chat):
                ids = await self.tokenise(ids, limits, tenant)
            check = partial(_checked, ids, params, limits)
            checked.append(await offload.run(_BYTES_PER_TOKEN * len(ids), check))
        return checked

    async def tokenise(
        self, prompt: str | Chat, limits: ModelLimits, tenant: str, add_special_tokens: bool = True
    ) -> list[int]:
        if isinstance(prompt, str):
            work = partial(self.encoder.text, prompt, add_special_tokens, limits)
        else:
            work = partial(self.encoder.chat, prompt, limits)
        self.encoder.check_size(len(prompt), limits)
        with self._untokenised.holding(tenant, len(prompt)):
            return await self._tokenising.run(len(prompt), work)

    async def run(
        self, pipeline: str, inputs: Mapping[str, Any], caller: Caller, size: int
    ) -> PipelineResult:
        """Names, types and list lengths are checked here. The worker counts the tokens.

        `size` is about how many bytes the inputs came in.
        """
        with self._opened(caller) as (billing, record):
            spec, record.pipeline = self.spec(pipeline), pipeline
            checked, tokens = await self.buffers.offload.run(
                size, partial(_checked_inputs, inputs, spec)
            )
            ticket = Ticket(prompt_tokens=tokens, pipeline=pipeline)
            billing.place_bid(ticket, content := (pipeline, checked))

            async def send(link: WorkerLink, ticket: Ticket) -> PipelineResult:
                billing.leave_queue()
                return await link.run(
                    Run(self._attempt(record.id), pipeline, checked, ticket.ordered), ticket
                )

            result = await self.failover.run(ticket, (billing.tenant, content), send)
            billing.used, record.worker, record.timings = (
                Usage(1, result.tokens),
                result.worker,
                result.timings,
            )
            result.charge = await billing.settle()
            return result

    async def replace_catalogue(
        self, pipeline: str, catalogue: str, file_name: str, content: bytearray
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

    def spec(self, name: str) -> PipelineSpec:
        if name not in self.pipelines:
            served = f"; the cluster has {', '.join(self.pipelines) or 'none'}"
            hint = did_you_mean(name, self.pipelines) or served
            raise NotFound(f"pipeline: none is called {name[:100]!r}{hint}")
        return self.pipelines[name]

    @contextmanager
    def _opened(self, caller: Caller) -> Iterator[tuple[RequestBilling, RequestRecord]]:
        record = RequestRecord(next(self._ids), caller.request_id, time.monotonic())
        try:
            record.billing = billing = RequestBilling(self.bank, caller, record.id, self.model)
            with billing, self.open.holding(billing.tenant, 1):
                yield billing, record
        except BaseException as error:
            cut_off = self.bank.closing and not isinstance(error, Exception)
            record.error = Unavailable if cut_off else type(error)
            raise
        finally:
            record.ended = time.monotonic()
            self.on_end(record)

    async def _serve(self, request: Request, ticket: Ticket, generation: Generation) -> None:
        """A task of its own, so that a request moves whether or not its client is reading."""
        stream = generation.outputs

        async def send(link: WorkerLink, ticket: Ticket) -> None:
            generation.billing.leave_queue()
            generation.worker = link.id
            placed = request._replace(
                id=self._attempt(request.id),
                ordered=ticket.ordered,
                pinned_blocks=ticket.pinned_blocks,
                resumed=stream.so_far(),
            )
            await link.generate(placed, stream, ticket)

        params = request.params
        content = ticket.tenant, request.prompt_ids, params.json_schema, params.regex, request.form
        try:
            await self.failover.run(ticket, content, send, stream.longest)
        except Exception as error:
            stream.fail(error)

    def _attempt(self, request_id: str) -> str:
        """A worker that comes back may still have output of the attempt before."""
        return f"{self.failover.moves}/{request_id}"

    def _ticket(self, ids: list[int], params: SamplingParams, namespace: bytes) -> Ticket:
        ticket = Ticket(prompt_tokens=len(ids), max_tokens=params.max_tokens, choices=params.n)
        if params.prompt_logprobs is None:  # else it is computed afresh, wherever it goes
            ticket.block_size = self.fleet.block_size
            ticket.hashes = reusable_hashes(namespace, ids, ticket.block_size)
        return ticket


def _checked(ids: Sequence[int], params: SamplingParams, limits: ModelLimits) -> CheckedIds:
    check_prompt(ids, params, limits)
    if (top := params.prompt_logprobs) is not None and len(ids) * (1 + top) > MAX_UNREAD:
        size = f"{len(ids)} tokens and their top logprobs"
        raise InvalidRequest("prompt_logprobs", f"{size} are over the limit of {MAX_UNREAD:,}")
    return CheckedIds("i", ids)


def _checked_inputs(inputs: Mapping[str, Any], spec: PipelineSpec) -> tuple[dict[str, Any], int]:
    checked = check_inputs(inputs, spec.inputs, spec.types)
    return checked, _guess_tokens(list(checked.values()))


def _guess_tokens(value: Any) -> int:
    """The size of a pipeline's inputs. Only the worker tokenises them."""
    if isinstance(value, list):
        return sum(map(_guess_tokens, value))
    return len(value) // _CHARACTERS_PER_TOKEN + 1 if isinstance(value, str) else 1
