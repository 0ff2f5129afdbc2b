"""The router as a Ray Serve replica, with its own gRPC and HTTP servers.

Serve's gRPC proxy is several times slower, has no TLS, and always binds every interface.
"""

from typing import Any

from ray.serve.handle import DeploymentHandle

from volery.protos.checkpoint import find_model, load_tokenizer
from volery.protos.frames import Endpoint
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.options import FrontOptions, RouterOptions
from volery.router.service import RouterService, tune_process
from volery.router.status import status_of

_LISTING_TIMEOUT_S = 5  # a call to a replica that has died can wait for ever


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
        fronts: FrontOptions,
    ) -> None:
        """`model` is the name that clients see, and `source` is where its files are."""

        async def discover() -> list[Endpoint]:
            listing = workers.broadcast("endpoint")
            found = await listing.results_async(
                timeout_s=_LISTING_TIMEOUT_S, return_exceptions=True
            )
            return [endpoint for endpoint in found if isinstance(endpoint, Endpoint)]

        tokenizer = load_tokenizer(find_model(source, weights=False))
        service = RouterService(
            model, tokenizer, discover, options, ledger, admin_digest, pipelines
        )
        await service.start(fronts)
        self._service, self._drain_s = service, fronts.drain_s
        tune_process()

    async def status(self) -> bytes:
        """For whoever holds Ray's token, and perhaps no key or certificate."""
        return status_of(self._service.router).SerializeToString()

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.stop(self._drain_s)
