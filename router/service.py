"""A whole router: its accounts, its links to workers and both APIs. It needs no Ray."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from volery.protos.pipeline.spec import PipelineSpec
from volery.router.accounts.bank import Bank
from volery.router.accounts.database import Database
from volery.router.api.grpc.server import GrpcServer
from volery.router.api.http.server import HttpServer
from volery.router.core import Router
from volery.router.fleet.fleet import Discover
from volery.router.options import ApiOptions, RouterOptions
from volery.router.prompts import PromptEncoder
from volery.router.sampling_defaults import read_sampling_defaults
from volery.router.served_model import ServedModel
from volery.router.updates.store import Store

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class RouterService:
    def __init__(
        self,
        model: str,
        tokenizer: "PreTrainedTokenizerFast",
        discover: Discover,
        options: RouterOptions,
        ledger: str,
        admin_digest: str,
        pipelines: Sequence[PipelineSpec] = (),
        cluster: str = "volery",
        store: str | None = None,
        folder: Path | None = None,
    ) -> None:
        """Pipelines' changes are kept under the `cluster`'s name, in `store` or else the ledger.
        `folder` has the model's small files."""
        defaults = (
            read_sampling_defaults(folder) if folder and options.model_sampling_defaults else {}
        )
        self.bank = Bank(Database(ledger), admin_digest, options.require_keys)
        encoder = PromptEncoder(tokenizer, options.reasoning, options.tool_format)
        changes = Store(Database(store or ledger), cluster)
        self.model = ServedModel(model, encoder, discover, options, pipelines, changes, defaults)
        self.router = Router(self.model, self.bank, options)

    async def start(self, options: ApiOptions, await_worker: bool = False) -> None:
        """With `await_worker`, the ports open only once it can answer."""
        self._linking = asyncio.create_task(self.model.keep_linked())
        await self.bank.start()
        if await_worker:
            await self.model.until_it_can_answer()
        self._grpc = GrpcServer(self.router, options)
        await self._grpc.start()
        self._http = HttpServer(self.router, options)
        self.grpc_port, self.http_port = self._grpc.port, self._http.port

    async def stop(self, grace_s: float) -> None:
        """Take no more requests, and give the open ones so long. The rest fail, and pay nothing."""
        self.bank.closing = True
        await asyncio.gather(self._grpc.stop(grace_s), self._http.stop(grace_s))
        await self.bank.stop()
        self._linking.cancel()
        await asyncio.wait([self._linking])
