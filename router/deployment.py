"""The router as a Ray Serve replica, with its own gRPC and HTTP servers.

Serve's gRPC proxy is several times slower, has no TLS, and always binds every interface.
"""

import asyncio
import logging
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.util import metrics

from volery.protos.checkpoint import find_model, load_tokenizer
from volery.protos.errors import SetupError
from volery.protos.frames import Endpoint
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.presence import be_present
from volery.router.metrics import Metrics
from volery.router.monitor import Monitor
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
        """`model` is the name that clients see, and `source` is where its files are.

        It returns once it can answer. Until then, Serve keeps the router that it replaces.
        """
        _check_proxy(fronts)

        async def discover() -> list[Endpoint]:
            listing = workers.broadcast("endpoint", source)
            found = await listing.results_async(
                timeout_s=_LISTING_TIMEOUT_S, return_exceptions=True
            )
            return [endpoint for endpoint in found if isinstance(endpoint, Endpoint)]

        tokenizer = load_tokenizer(find_model(source, weights=False))
        service = RouterService(
            model, tokenizer, discover, options, ledger, admin_digest, pipelines
        )
        await service.start(fronts, await_worker=True)
        log = _request_log() if options.log_requests else None
        self._monitor = Monitor(service.router, Metrics(metrics, model), log)
        self._monitoring = asyncio.create_task(self._monitor.run())
        self._stopping: asyncio.Task[None] | None = None
        self._service, self._drain_s = service, fronts.drain_s
        self._present = be_present("router", lambda: True, self.__del__)
        tune_process()

    async def status(self) -> bytes:
        """For whoever holds Ray's token, and perhaps no key or certificate."""
        return status_of(self._service.router).SerializeToString()

    async def check_health(self) -> None:
        if self._stopping and self._stopping.done():
            raise RuntimeError("the router was drained")

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._stopping = self._stopping or asyncio.create_task(self._stop())
            await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        await self._service.stop(self._drain_s)
        self._monitoring.cancel()
        await self._monitor.report()


def _request_log() -> "logging.LoggerAdapter[Any]":
    """The replica's log file, which the dashboard shows; not the terminal."""
    (log := logging.getLogger("ray.serve.requests")).setLevel(logging.INFO)
    return logging.LoggerAdapter(log, {"log_to_stderr": False})


def _check_proxy(fronts: FrontOptions) -> None:
    """Serve's own HTTP proxy would share its port without a word, and take half of the calls."""
    client = serve.context._get_global_client()
    if client and client.http_config.port in (fronts.http_port, fronts.grpc_port):
        details = client.get_serve_details()
        if details["proxy_location"] != "Disabled":
            raise SetupError(
                f"Serve's proxy has port {client.http_config.port}: set proxy_location to "
                "Disabled in Serve's config, or choose another http_port"
            )
