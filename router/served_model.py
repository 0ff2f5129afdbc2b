"""One model, under the name that clients use: its prompts, its limits, and its workers."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from volery.protos.api.errors import Unavailable
from volery.protos.api.request import Adapter, Request
from volery.protos.api.sampling import ModelLimits
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.block_hash import reusable_hashes, with_adapter
from volery.protos.wire.frames import Run
from volery.router.fleet.attempt import Attempt
from volery.router.fleet.failover import Failover
from volery.router.fleet.fleet import Discover, Fleet, Wake
from volery.router.fleet.link import WorkerLink
from volery.router.limits.offload import Offload
from volery.router.limits.quotas import MAX_OPEN_REQUESTS, MAX_UNTOKENISED_CHARACTERS, Quota
from volery.router.limits.sizes import MAX_REQUEST_BYTES
from volery.router.limits.tracebacks import to_keep
from volery.router.options import RouterOptions
from volery.router.prompts import PromptEncoder
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Demand, Ticket
from volery.router.streams import Stream
from volery.router.updates.keeper import Keeper
from volery.router.updates.store import Store


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    name: str  # that clients use
    aliases: Sequence[str] = ()  # further names, which metrics and bills do not have
    source: str  # a folder, or a hub name with its commit
    pins: Mapping[str, str] = field(default_factory=dict)  # the same for its pipelines' models
    chat_template: str | None = None
    options: RouterOptions = field(default_factory=RouterOptions)
    pipelines: Sequence[PipelineSpec] = ()  # that its workers start with
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    is_first: bool = True  # of its cluster: it has the stored pipelines that name no model
    scales_to_zero: bool = False


class ServedModel:
    def __init__(
        self,
        plan: ModelPlan,
        encoder: PromptEncoder,
        sampling_defaults: Mapping[str, Any],
        store: Store,
        discover: Discover,
        wake: Wake | None = None,
    ) -> None:
        self.plan, self.name, self.options = plan, plan.name, (options := plan.options)
        self.encoder = encoder
        self.sampling_defaults = sampling_defaults  # for the parameters that a request leaves out
        self.dispatcher = Dispatcher(options)
        self.fleet = Fleet(discover, self.dispatcher, wake)
        self._failover = Failover(self.fleet, options)
        self.keeper = Keeper(self.fleet, store, plan.pipelines)
        self.tokenising = Offload("tokenising", small=400, large=100_000, threads=None)
        share = options.tenant_share
        self.open = Quota("open requests", MAX_OPEN_REQUESTS, share)
        self.untokenised = Quota("characters to tokenise", MAX_UNTOKENISED_CHARACTERS, share)

    def take_part_of_bounds(self, num_models: int) -> None:
        self.open.most = MAX_OPEN_REQUESTS // num_models
        self.untokenised.most = max(MAX_UNTOKENISED_CHARACTERS // num_models, MAX_REQUEST_BYTES)

    @property
    def pipelines(self) -> Mapping[str, PipelineSpec]:
        return self.keeper.specs

    @property
    def links(self) -> list[WorkerLink]:
        return self.fleet.links

    @property
    def num_moves(self) -> int:
        """Requests that went on from a lost worker."""
        return self._failover.moves

    async def keep_linked(self) -> None:
        """Runs until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.keeper.run())
            tasks.create_task(self.fleet.run(self.keeper.admit))

    async def until_it_can_answer(self) -> None:
        if not self.plan.scales_to_zero:
            await self.fleet.linked(self.keeper.own_specs)

    async def limits(self) -> ModelLimits:
        return await self.fleet.limits()

    async def check_adapter(self, source: str) -> Adapter:
        """A worker reads it. Raises InvalidRequest."""
        async with self.fleet.patience():
            await self.fleet.linked()
        return Adapter(*await self.links[0].update("adapter", source))

    def demand(self, request: Request) -> Demand:
        ids, params, adapter = request.prompt_ids, request.params, request.adapter
        demand = Demand(
            len(ids), params.max_tokens, params.n, adapter=adapter.digest if adapter else ""
        )
        if request.resumed:
            going_on = request.unfinished().values()
            demand = demand.after(max(map(len, going_on)))._replace(choices=len(going_on))
        if params.prompt_logprobs is not None:  # it is computed afresh, wherever it goes
            return demand
        namespace, size = with_adapter(request.namespace, adapter), self.fleet.block_size
        return demand._replace(hashes=reusable_hashes(namespace, ids, size), block_size=size)

    async def generate(
        self, request: Request, ticket: Ticket, stream: Stream, on_sent: Callable[[Attempt], object]
    ) -> None:
        """Fills the stream, or fails it. `on_sent` is told each worker that the request goes to."""

        async def send(link: WorkerLink, ticket: Ticket) -> None:
            on_sent(attempt := Attempt(link.id, time.monotonic()))
            placed = request._replace(
                id=self._attempt(request.id),
                ordered=ticket.round.ordered,
                pinned_blocks=ticket.round.pinned_blocks,
                resumed=stream.so_far(),
                precedence=link.precedence(ticket),
                peer=ticket.assignment.peer,
            )
            await link.generate(placed, stream, ticket, attempt)

        params = request.params
        content = request.tenant, request.prompt_ids, params.json_schema, params.regex, request.form
        had = stream.longest()  # which the ticket's demand counts already
        try:
            await self._failover.run(ticket, content, send, lambda: max(stream.longest() - had, 0))
        except Exception as error:
            stream.fail(to_keep(error))

    async def run(
        self, run: Run, ticket: Ticket, on_sent: Callable[[Attempt], object]
    ) -> PipelineResult:
        async def send(link: WorkerLink, ticket: Ticket) -> PipelineResult:
            on_sent(attempt := Attempt(link.id, time.monotonic()))
            placed = run._replace(
                id=self._attempt(run.id),
                ordered=ticket.round.ordered,
                precedence=link.precedence(ticket),
            )
            return await link.run(placed, ticket, attempt)

        all_unfit = self.links and all(run.pipeline in link.view.unfit for link in self.links)
        if all_unfit and not self.fleet.admitting:
            raise Unavailable(f"pipeline {run.pipeline}: {self.links[0].view.unfit[run.pipeline]}")
        content = ticket.demand.tenant, run.pipeline, run.inputs
        return await self._failover.run(ticket, content, send)

    def _attempt(self, request_id: str) -> str:
        """A worker that comes back may still have output of the attempt before."""
        return f"{self.num_moves}/{request_id}"
