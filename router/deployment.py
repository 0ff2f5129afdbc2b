"""The router as a Ray Serve replica, with its own gRPC server.

Serve's gRPC proxy is several times slower, has no TLS, and always binds every interface.
"""

import asyncio
import contextlib
from typing import Any

from ray.serve.handle import DeploymentHandle

from volery.protos.checkpoint import find_model, load_tokenizer
from volery.protos.frames import Endpoint
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.accounts.bank import Bank
from volery.router.accounts.database import Database
from volery.router.core import Router
from volery.router.dispatch import Dispatcher
from volery.router.fleet import Fleet
from volery.router.grpc_front import start_grpc
from volery.router.options import RouterOptions
from volery.router.prompts import PromptEncoder

_LISTING_TIMEOUT_S = 5  # a call to a replica that has died can wait for ever
_STOP_GRACE_S = 2


class RouterReplica:
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor
        self,
        workers: "DeploymentHandle[Any]",
        model: str,
        source: str,
        options: RouterOptions,
        ledger: str,
        admin_digest: str,
        pipelines: list[PipelineSpec],
        host: str,
        grpc_port: int,
    ) -> None:
        """`model` is the name that clients see, and `source` is where its files are."""

        async def discover() -> list[Endpoint]:
            listing = workers.broadcast("endpoint")
            found = await listing.results_async(
                timeout_s=_LISTING_TIMEOUT_S, return_exceptions=True
            )
            return [endpoint for endpoint in found if isinstance(endpoint, Endpoint)]

        encoder = PromptEncoder(load_tokenizer(find_model(source, weights=False)))
        fleet = Fleet(discover, Dispatcher(options))
        self._bank = Bank(Database(ledger), admin_digest)
        await self._bank.start()
        router = Router(model, encoder, fleet, self._bank, pipelines)
        self._server, _ = await start_grpc(router, host, grpc_port)
        self._fleet_task = asyncio.create_task(fleet.run())

    async def __del__(self) -> None:
        if hasattr(self, "_fleet_task"):
            self._bank.closing = True
            await self._server.stop(_STOP_GRACE_S)
            await self._bank.stop()
            self._fleet_task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._fleet_task
