"""A request's way through the router, whichever interface it came by: bid, place, charge."""

import asyncio
import itertools
import secrets
import time
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from volery.common.text.chats import Chat
from volery.protos.api.errors import Exhausted, InvalidRequest, NotFound, Unavailable
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.request import Request
from volery.protos.api.sampling import ModelLimits, SamplingParams, check_params, check_prompt
from volery.protos.pipeline.inputs import check_inputs
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.block_hash import cache_namespace
from volery.protos.wire.frames import Run
from volery.router.accounts.bank import Bank
from volery.router.accounts.billing import Caller, RequestBilling
from volery.router.accounts.records import Usage
from volery.router.fitting import WHOLE, Fitting
from volery.router.fleet.attempt import Attempt
from volery.router.limits.buffers import Buffers
from volery.router.limits.pace import Pace
from volery.router.limits.quotas import MAX_OPEN_REQUESTS
from volery.router.models import Models
from volery.router.options import RouterOptions
from volery.router.peers import Peers
from volery.router.prompts import roomy
from volery.router.record import RequestRecord
from volery.router.response_store import ResponseStore
from volery.router.scheduling.ticket import Demand
from volery.router.served_model import ServedModel
from volery.router.streams import MAX_UNREAD, FlushTimer, Stream

MAX_SALT_CHARACTERS = 1024
MAX_RESUMED_TOKENS = 256 << 10
_CHARACTERS_PER_TOKEN = 4
_BYTES_PER_TOKEN = 4  # a token costs about as much to check as so many bytes do to parse


class CheckedIds(array):  # type: ignore[type-arg]
    """A prompt that `Router.prepare` has found sound, with the parameters that it was given."""


Prompt = str | Sequence[int] | Chat


@dataclass
class Generation:
    id: str
    model: str  # an adapter's name, or else the model's
    prompt_ids: list[int]
    outputs: Stream
    billing: RequestBilling
    attempts: list[Attempt]
    streaming: bool

    @property
    def worker(self) -> str:
        """The latest."""
        return self.attempts[-1].worker if self.attempts else ""

    async def pieces(self) -> AsyncIterator[tuple[list[Output], Charge | None]]:
        """What is new, joined by choice. The last piece waits for the charge, and carries it."""
        undelivered = self.streaming
        async for outputs in self.outputs:
            if self.outputs.choices_left or self.outputs.error:
                yield outputs, None
            else:
                self.tally()
                yield outputs, await self.billing.settle()
            if undelivered:
                undelivered = False
                self.billing.note_delivery()

    def tally(self) -> None:
        stream = self.outputs
        unread = isinstance(stream.error, Exhausted) and stream.output_tokens  # the client's doing
        self.billing.failure = type(stream.error) if stream.error and not unread else None
        if stream.output_tokens:
            prompt_tokens = len(self.prompt_ids) + stream.resumed_tokens
            self.billing.used = Usage(1, prompt_tokens, stream.cached_tokens, stream.output_tokens)
            self.billing.resumed_tokens = stream.resumed_tokens


class Router:
    def __init__(
        self,
        models: Models,
        bank: Bank,
        peers: Peers,
        responses: ResponseStore,
        options: RouterOptions,
    ) -> None:
        self.models, self.bank, self.peers, self.responses = models, bank, peers, responses
        self.buffers = Buffers(options.tenant_share)
        self.pace = Pace()  # of batches' parts, as they are checked, start or are cancelled
        self._timer = FlushTimer()
        self.on_end: Callable[[RequestRecord], object] | None = None
        prefix = secrets.token_hex(6)  # a worker may serve two routers at once
        self._ids = (f"{prefix}-{number}" for number in itertools.count())

    @asynccontextmanager
    async def generate(
        self,
        name: str,
        prompt: Prompt,
        params: SamplingParams,
        caller: Caller,
        *,
        streaming: bool,
        cache_salt: str = "",
        resumed: Sequence[Sequence[int] | None] = (),
        fitting: Fitting = WHOLE,
    ) -> AsyncIterator[Generation]:
        """Leaving the block, in any way, cancels what is left of the request.

        A refusal is raised on entry, or else in place of the first piece. `name` is a model's or
        an adapter's, and `resumed` is as in Request.
        """
        model, adapter = self.models.find(name), self.models.adapter(name)
        name = name if adapter else model.name  # an alias is billed as its model
        await self.peers.await_room(caller.api_key)
        with self._opened(model, name, caller) as (billing, record):
            record.operation = "chat" if isinstance(prompt, Chat) else "text_completion"
            _check_resumed(resumed, params)
            billing.resumes = bool(resumed)
            if len(cache_salt) > MAX_SALT_CHARACTERS:
                raise InvalidRequest("cache_salt", f"is over {MAX_SALT_CHARACTERS} characters")
            if isinstance(prompt, str | Chat):  # spare a full router the tokenising
                guess = len(prompt) // _CHARACTERS_PER_TOKEN
                model.dispatcher.check_room(
                    billing.tenant, billing.highest_bid, guess, caller.background
                )
            if not isinstance(checked := prompt, CheckedIds):
                (checked,) = await self.prepare(model, [prompt], params, billing.tenant, fitting)
            prompt_ids = checked.tolist()
            if fitting.shortens_answer:
                params = fitting.params(params, len(prompt_ids), (await model.limits()).max_length)
            form = model.encoder.form(prompt, prompt_ids) if isinstance(prompt, Chat) else None

            namespace = cache_namespace(model.name, billing.cache_owner, cache_salt)
            request = Request(
                record.id,
                prompt_ids,
                params,
                namespace,
                form=form,
                resumed=resumed,
                adapter=adapter,
            )
            demand = await self.buffers.offload.run(len(prompt_ids), partial(model.demand, request))
            if resumed:
                _check_room(demand, await model.limits())
            record.queued_at = time.monotonic()
            ticket = billing.place_bid(demand, (prompt_ids, params.given()))
            if params.temperature and params.seed is None and billing.seed is not None:
                request = request._replace(params=replace(params, seed=billing.seed))
            timer = self._timer if streaming else None
            stream = Stream(params.n, timer, params.logprobs or 0)
            stream.resume(resumed)
            generation = Generation(
                record.id, name, prompt_ids, stream, billing, record.attempts, streaming
            )
            request = request._replace(tenant=billing.tenant, batch=ticket.demand.batch)
            # A task of its own, so that it moves on from a lost worker while nobody reads.
            sent = partial(_note_sent, billing, record)
            serving = asyncio.create_task(model.generate(request, ticket, stream, sent))
            try:
                yield generation
            finally:
                if not stream.ended:  # else it is about to return, and has nothing to cancel
                    serving.cancel()
                generation.tally()
                record.note_generation(params, stream)

    def tenant(self, api_key: str) -> str:
        account = self.bank.authenticate(api_key)
        return account.tenant.name if account else ""

    def places(self, caller: Caller) -> asyncio.Semaphore:
        """For the requests of one batch, so that they do not fail on the tenant's own cap."""
        account = self.bank.authenticate(caller.api_key)
        return asyncio.Semaphore(
            (account and account.tenant.terms.max_running) or MAX_OPEN_REQUESTS
        )

    async def prepare(
        self,
        model: ServedModel,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        tenant: str = "",
        fitting: Fitting = WHOLE,
    ) -> list[CheckedIds]:
        """Their ids, if a worker can serve every one. The cheap refusals come first."""
        with model.untokenised.holding(tenant, sum(map(len, prompts))):
            limits = await model.limits()
        if not limits.kv_tokens:
            raise InvalidRequest("model", "the workers run pipelines only (pipelines_only)")
        offload = self.buffers.offload
        checked: list[CheckedIds] = []
        await offload.run(params.size, partial(check_params, params, limits.vocab_size))
        for ids in prompts:
            if checked:
                await self.pace.step()
            if isinstance(ids, str | Chat):
                uncut = roomy(limits) if fitting.prompt_tokens else limits
                ids = await self.tokenise(model, ids, uncut, tenant)
            check = partial(_checked, ids, params, limits, fitting, model.encoder.bos_id)
            checked.append(await offload.run(_BYTES_PER_TOKEN * len(ids), check))
        return checked

    async def tokenise(
        self,
        model: ServedModel,
        prompt: str | Chat,
        limits: ModelLimits,
        tenant: str,
        add_special_tokens: bool = True,
    ) -> list[int]:
        if isinstance(prompt, str):
            work = partial(model.encoder.text, prompt, add_special_tokens, limits)
        else:
            work = partial(model.encoder.chat, prompt, limits)
        model.encoder.check_size(len(prompt), limits)
        with model.untokenised.holding(tenant, len(prompt)):
            return await model.tokenising.run(len(prompt), work)

    def pipeline(self, name: str, caller: Caller) -> tuple[ServedModel, PipelineSpec]:
        """An unknown name is counted as a failed request of the first model.

        Its error lists the known names, so the key is checked first.
        """
        try:
            return self.models.pipeline(name)
        except NotFound:
            first = self.models.find()
            with self._opened(first, first.name, caller):
                raise

    async def run(
        self,
        model: ServedModel,
        spec: PipelineSpec,
        inputs: Mapping[str, Any],
        caller: Caller,
        size: int,
    ) -> PipelineResult:
        """Names, types and list lengths are checked here. The worker counts the tokens.

        `size` is about how many bytes the inputs came in.
        """
        await self.peers.await_room(caller.api_key)
        with self._opened(model, model.name, caller) as (billing, record):
            pipeline = record.pipeline = spec.name
            checked, tokens = await self.buffers.offload.run(
                size, partial(_checked_inputs, inputs, spec)
            )
            record.queued_at = time.monotonic()
            ticket = billing.place_bid(Demand(tokens, pipeline=pipeline), (pipeline, checked))
            sent = partial(_note_sent, billing, record)
            result = await model.run(Run(record.id, pipeline, checked), ticket, sent)
            billing.used = Usage(1, result.tokens)
            record.timings = result.timings
            result.charge = await billing.settle()
            return result

    @contextmanager
    def _opened(
        self, model: ServedModel, billed_as: str, caller: Caller
    ) -> Iterator[tuple[RequestBilling, RequestRecord]]:
        record = RequestRecord(
            id=next(self._ids),
            label=caller.request_id,
            model=model.name,
            began=time.monotonic(),
            asked_model=billed_as,
            traceparent=caller.traceparent,
            tracestate=caller.tracestate,
            background=caller.background,
        )
        billing = None
        try:
            billing = RequestBilling(self.bank, caller, record.id, billed_as, model.name)
            with billing, model.open.holding(billing.tenant, 1):
                yield billing, record
        except BaseException as error:
            cut_off = self.bank.closing and not isinstance(error, Exception)
            record.error = Unavailable if cut_off else type(error)
            raise
        finally:
            record.ended = time.monotonic()
            if billing:
                record.note_billing(billing)
            if self.on_end:
                self.on_end(record)


def _note_sent(billing: RequestBilling, record: RequestRecord, attempt: Attempt) -> None:
    billing.leave_queue()
    record.attempts.append(attempt)


def _checked(
    ids: Sequence[int],
    params: SamplingParams,
    limits: ModelLimits,
    fitting: Fitting,
    bos_id: int | None,
) -> CheckedIds:
    ids = fitting.prompt(ids, params, limits, bos_id)
    check_prompt(ids, fitting.params(params, len(ids), limits.max_length), limits)
    if (top := params.prompt_logprobs) is not None and len(ids) * (1 + top) > MAX_UNREAD:
        size = f"{len(ids)} tokens and their top logprobs"
        raise InvalidRequest("prompt_logprobs", f"{size} are over the limit of {MAX_UNREAD:,}")
    return CheckedIds("i", ids)


def _check_resumed(resumed: Sequence[Sequence[int] | None], params: SamplingParams) -> None:
    """The worker checks the tokens themselves."""
    if resumed and (len(resumed) != params.n or all(x is None for x in resumed)):
        raise InvalidRequest("resumed", f"must list all {params.n} choice(s), and not all ended")
    if sum(len(x or ()) for x in resumed) > MAX_RESUMED_TOKENS:
        raise InvalidRequest("resumed", f"has over {MAX_RESUMED_TOKENS:,} tokens")


def _check_room(demand: Demand, limits: ModelLimits) -> None:
    if demand.max_tokens == 0 or demand.prompt_tokens >= limits.max_length:
        raise InvalidRequest("resumed", "leaves no room for output")


def _checked_inputs(inputs: Mapping[str, Any], spec: PipelineSpec) -> tuple[dict[str, Any], int]:
    checked = check_inputs(inputs, spec.inputs, spec.types)
    return checked, guess_tokens(list(checked.values()))


def guess_tokens(value: Any) -> int:
    """The size of a pipeline's inputs. Only the worker tokenises them."""
    if isinstance(value, list):
        return sum(map(guess_tokens, value))
    return len(value) // _CHARACTERS_PER_TOKEN + 1 if isinstance(value, str) else 1
