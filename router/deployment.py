"""The router as a Ray Serve replica, with its own gRPC and HTTP servers.

Serve's gRPC proxy is several times slower, has no TLS, and always binds every interface.
"""

import asyncio
import contextlib
import http.client
import logging
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.util import metrics

from volery.common.hub import find_model
from volery.common.probes import answer_probes
from volery.common.text.tokenizer import load_tokenizer
from volery.protos.api.address import reachable_host
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.frames import Endpoint
from volery.router.accounts.records import IN_MEMORY
from volery.router.limits.process import Held, free_memory, tune_process
from volery.router.observability.metrics import Metrics
from volery.router.observability.monitor import Monitor
from volery.router.observability.status import status_of
from volery.router.options import ApiOptions, RouterOptions
from volery.router.service import RouterService

_LISTING_TIMEOUT_S = 5  # a call to a replica that has died can wait for ever
_PROXY_START_S = 60


class RouterReplica:
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor
        self,
        workers: "DeploymentHandle[Any]",
        model: str,
        source: str,
        pins: dict[str, str],
        chat_template: str | None,
        options: RouterOptions,
        ledger: str,
        admin_digest: str,
        pipelines: list[PipelineSpec],
        api_options: ApiOptions,
    ) -> None:
        """`model` is the name that clients see, and `source` names its files. `pins` name those of
        the pipelines' models. It uses only workers that have loaded the same.

        It returns once it can answer. Until then, Serve keeps the router that it replaces.
        """

        async def discover() -> list[Endpoint]:
            listing = workers.broadcast("endpoint", source, pins)
            found = await listing.results_async(
                timeout_s=_LISTING_TIMEOUT_S, return_exceptions=True
            )
            return [endpoint for endpoint in found if isinstance(endpoint, Endpoint)]

        tokenizer = load_tokenizer(folder := find_model(source, weights=False))
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        await asyncio.to_thread(_check_proxy, api_options)
        name = serve.get_replica_context().app_name
        store = _session_file(f"{quote(name, safe='')}.db") if ledger == IN_MEMORY else None
        service = RouterService(
            model,
            tokenizer,
            discover,
            options,
            ledger,
            admin_digest,
            pipelines,
            name,
            store,
            folder,
        )
        await service.start(api_options, await_worker=True)
        log = _request_log() if options.log_requests else None
        self._monitor = Monitor(service.router, Metrics(metrics, model), log)
        self._monitoring = asyncio.create_task(self._monitor.run())
        self._stopping: asyncio.Task[None] | None = None
        self._service, self._drain_s = service, api_options.drain_s
        self._probes = answer_probes("router", lambda: True, self.__del__)
        tune_process()
        self._freeing = asyncio.create_task(free_memory(self._held))

    def _held(self) -> Held:
        router = self._service.router
        return Held(router.open.total + self._monitor.num_unreported, router.buffers.held.total)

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


def _session_file(name: str) -> str:
    """A file that outlives this router, and no later Ray will open."""
    node_id = ray.get_runtime_context().get_node_id()
    socket = next(node["RayletSocketName"] for node in ray.nodes() if node["NodeID"] == node_id)
    return str(Path(socket).parents[1] / name)


def _request_log() -> "logging.LoggerAdapter[Any]":
    """The replica's log file, which the dashboard shows; not the terminal."""
    (log := logging.getLogger("ray.serve.requests")).setLevel(logging.INFO)
    return logging.LoggerAdapter(log, {"log_to_stderr": False})


def _check_proxy(api_options: ApiOptions) -> None:
    """Serve's own HTTP proxy would share its port without a word, and take half of the calls."""
    node, deadline = ray.get_runtime_context().get_node_id(), time.monotonic() + _PROXY_START_S
    while (state := serve.status().proxies.get(node)) == "STARTING" and time.monotonic() < deadline:
        time.sleep(0.2)
    for port in (api_options.http_port, api_options.grpc_port):
        if state and _is_serves_proxy(api_options.host, port):
            raise SetupError(
                f"Serve's proxy has port {port}: set proxy_location to Disabled in Serve's config, "
                "or choose another http_port"
            )


def _is_serves_proxy(host: str, port: int) -> bool:
    """Serve does not say which port its proxy has. The router that this one replaces may be on
    the port too, but has no such route."""
    connection = http.client.HTTPConnection(reachable_host(host), port, timeout=5)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/-/healthz")
        return connection.getresponse().status in (200, 503)  # 503 while it has no routes
    return False
