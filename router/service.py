"""A whole router: its accounts, its links to workers and both APIs. It needs no Ray."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from volery.common.hub import find_model
from volery.common.text.tokenizer import load_tokenizer
from volery.protos.api.errors import Unavailable
from volery.router.accounts.bank import PATIENCE_S, Bank
from volery.router.accounts.database import Database
from volery.router.api.grpc.server import GrpcServer
from volery.router.api.http.server import HttpServer
from volery.router.core import Router
from volery.router.fleet.fleet import Discover, Wake
from volery.router.models import Models
from volery.router.observability.monitor import Log, Monitor
from volery.router.observability.scrape import Scrapes
from volery.router.options import ApiOptions, RouterOptions
from volery.router.peers import Peers
from volery.router.prompts import PromptEncoder
from volery.router.response_store import ResponseStore
from volery.router.sampling_defaults import read_sampling_defaults
from volery.router.served_model import ModelPlan, ServedModel
from volery.router.updates.adapters import AdapterStore
from volery.router.updates.store import Store

if TYPE_CHECKING:
    from volery.router.observability.traces import Traces


class RouterService:
    def __init__(
        self,
        options: RouterOptions,
        ledger: str,
        admin_digest: str,
        cluster: str = "volery",
        store: str | None = None,
        router_id: str = "",
    ) -> None:
        """Pipelines' changes, adapters and responses are kept under the `cluster`'s name, in
        `store` or else the ledger."""
        self._cluster, self._store = cluster, store or ledger
        self.bank = Bank(
            Database(ledger), admin_digest, options.require_keys, options.api_key_digests
        )
        self._adapters = AdapterStore(Database(self._store), cluster)
        self.models = Models(self._adapters)
        router_id = router_id or secrets.token_hex(4)
        self.peers = Peers(self.bank, self.models, router_id, options.heartbeat_limit_s)
        responses = ResponseStore(Database(self._store), cluster, options.response_store_mb << 20)
        self.router = Router(self.models, self.bank, self.peers, responses, options)

    async def link(
        self, plan: ModelPlan, discover: Discover, wake: Wake | None = None
    ) -> ServedModel:
        """A model that looks for its workers, and that `models` can then offer."""
        encoder, defaults = await asyncio.to_thread(_read_files, plan)
        owner = self._cluster if plan.is_first else f"{self._cluster}/{plan.name}"
        store = Store(Database(self._store), owner)
        self.models.link(model := ServedModel(plan, encoder, defaults, store, discover, wake))
        return model

    async def start(
        self,
        options: ApiOptions,
        await_workers: Iterable[str] = (),
        ray_metrics: Any = None,
        log: Log | None = None,
    ) -> None:
        """The ports open only once the models in `await_workers` can answer. The last two arguments
        are the Monitor's."""
        self._traces = await asyncio.to_thread(_traces, options, self.peers.endpoint.id)
        trace = self._traces.add if self._traces else None
        self.monitor = Monitor(self.router, ray_metrics, log, trace)
        await self.bank.start()
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._adapters.refresh(), PATIENCE_S)
        self._following = asyncio.create_task(self._adapters.run())
        self._storing = asyncio.create_task(self.router.responses.run())
        scrapes = Scrapes(self.router, self.monitor)
        self._http = HttpServer(self.router, options, scrapes.text)  # while the workers load
        await _until_they_answer([self.models.find(name) for name in await_workers])
        self._grpc = GrpcServer(self.router, options)
        await self._grpc.start()
        self._http.start()
        scrapes.serve_on(self._http.port)
        self._monitoring = asyncio.create_task(self.monitor.run())
        self.grpc_port, self.http_port = self._grpc.port, self._http.port

    async def stop(self, grace_s: float) -> None:
        """Take no more requests, and give the open ones so long. The rest fail, and pay nothing."""
        self.bank.closing = True
        await asyncio.gather(self._grpc.stop(grace_s), self._http.stop(grace_s))
        self.peers.stop()
        self._following.cancel()
        self._storing.cancel()
        await self.bank.stop()
        await self.models.stop()
        self._monitoring.cancel()
        await self.monitor.count()
        if self._traces:
            await asyncio.to_thread(self._traces.close)


def _traces(options: ApiOptions, router_id: str) -> "Traces | None":
    if not options.otlp_traces_endpoint:
        return None
    from volery.router.observability.traces import Traces  # the SDK is slow to import

    return Traces(options.otlp_traces_endpoint, router_id)


async def _until_they_answer(models: list[ServedModel]) -> None:
    """Once one can, the rest have their `worker_wait_s`: a broken model must not shut out all."""
    awake = [model for model in models if not model.plan.scales_to_zero]
    if waits := [asyncio.create_task(model.until_it_can_answer()) for model in awake]:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(waits, timeout=max(model.options.worker_wait_s for model in awake))
        for wait in waits:
            wait.cancel()


def _read_files(plan: ModelPlan) -> tuple[PromptEncoder, dict[str, Any]]:
    options, folder = plan.options, find_model(plan.source, weights=False)
    tokenizer = load_tokenizer(folder)
    tokenizer.chat_template = plan.chat_template or tokenizer.chat_template
    defaults = read_sampling_defaults(folder) if options.model_sampling_defaults else {}
    return PromptEncoder(tokenizer, options.reasoning, options.tool_format), defaults
