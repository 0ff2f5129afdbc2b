"""One model, under the name that clients use: its prompts, its limits, and its workers."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from volery.protos.api.errors import NotFound, Unavailable, did_you_mean
from volery.protos.api.request import Request
from volery.protos.api.sampling import ModelLimits, SamplingParams
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import Run
from volery.router.fleet.failover import Failover
from volery.router.fleet.fleet import Discover, Fleet
from volery.router.fleet.link import WorkerLink
from volery.router.limits.tracebacks import to_keep
from volery.router.options import RouterOptions
from volery.router.prompts import PromptEncoder
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Demand, Ticket
from volery.router.streams import Stream
from volery.router.updates.keeper import Keeper
from volery.router.updates.store import Store


class ServedModel:
    def __init__(
        self,
        name: str,
        encoder: PromptEncoder,
        discover: Discover,
        options: RouterOptions,
        pipelines: Sequence[PipelineSpec],
        store: Store,
        sampling_defaults: Mapping[str, Any],
    ) -> None:
        """`pipelines` are those that its workers start with."""
        self.name, self.encoder, self.options = name, encoder, options
        self.sampling_defaults = sampling_defaults  # for the parameters that a request leaves out
        self.dispatcher = Dispatcher(options)
        self.fleet = Fleet(discover, self.dispatcher)
        self._failover = Failover(self.fleet, options)
        self.keeper = Keeper(self.fleet, store, pipelines)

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
        await self.fleet.linked(self.keeper.own_specs)

    async def until_ready_is(self, ready: bool) -> None:
        await self.fleet.until(lambda: bool(self.links) == ready)

    async def limits(self) -> ModelLimits:
        return await self.fleet.limits()

    def pipeline(self, name: str) -> PipelineSpec:
        if name not in self.pipelines:
            served = f"; the cluster has {', '.join(self.pipelines) or 'none'}"
            hint = did_you_mean(name, self.pipelines) or served
            raise NotFound(f"pipeline: none is called {name[:100]!r}{hint}")
        return self.pipelines[name]

    def demand(self, prompt_ids: list[int], params: SamplingParams, namespace: bytes) -> Demand:
        demand = Demand(len(prompt_ids), max_tokens=params.max_tokens, choices=params.n)
        if params.prompt_logprobs is not None:  # it is computed afresh, wherever it goes
            return demand
        size = self.fleet.block_size
        return demand._replace(hashes=reusable_hashes(namespace, prompt_ids, size), block_size=size)

    async def generate(
        self, request: Request, ticket: Ticket, stream: Stream, on_sent: Callable[[str], object]
    ) -> None:
        """Fills the stream, or fails it. `on_sent` is told each worker that the request goes to."""

        async def send(link: WorkerLink, ticket: Ticket) -> None:
            on_sent(link.id)
            placed = request._replace(
                id=self._attempt(request.id),
                ordered=ticket.round.ordered,
                pinned_blocks=ticket.round.pinned_blocks,
                resumed=stream.so_far(),
            )
            await link.generate(placed, stream, ticket)

        params = request.params
        content = request.tenant, request.prompt_ids, params.json_schema, params.regex, request.form
        try:
            await self._failover.run(ticket, content, send, stream.longest)
        except Exception as error:
            stream.fail(to_keep(error))

    async def run(self, run: Run, ticket: Ticket, on_sent: Callable[[], object]) -> PipelineResult:
        async def send(link: WorkerLink, ticket: Ticket) -> PipelineResult:
            on_sent()
            placed = run._replace(id=self._attempt(run.id), ordered=ticket.round.ordered)
            return await link.run(placed, ticket)

        all_unfit = self.links and all(run.pipeline in link.view.unfit for link in self.links)
        if all_unfit and not self.fleet.admitting:
            raise Unavailable(f"pipeline {run.pipeline}: {self.links[0].view.unfit[run.pipeline]}")
        content = ticket.demand.tenant, run.pipeline, run.inputs
        return await self._failover.run(ticket, content, send)

    def _attempt(self, request_id: str) -> str:
        """A worker that comes back may still have output of the attempt before."""
        return f"{self.num_moves}/{request_id}"
