"""The router as a Ray Serve replica, with its own gRPC and HTTP servers.

Serve's gRPC proxy is several times slower, has no TLS, and always binds every interface.
"""

import asyncio
import contextlib
import http.client
import logging
import time
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ray
from ray import serve
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.util import metrics

from volery.common.probes import answer_probes
from volery.protos.api.address import reachable_host
from volery.protos.api.errors import SetupError
from volery.protos.wire.frames import Endpoint
from volery.router.accounts.records import IN_MEMORY
from volery.router.fleet.fleet import Discover, Wake
from volery.router.guests import Guests, Offer
from volery.router.limits.process import Held, free_memory, tune_process
from volery.router.observability.monitor import Log
from volery.router.observability.status import status_of
from volery.router.options import ApiOptions, RouterOptions
from volery.router.served_model import ModelPlan
from volery.router.service import RouterService

_LISTING_TIMEOUT_S = 5  # a call to a replica that has died can wait for ever
_PROXY_START_S = 60


Served = tuple[ModelPlan, "DeploymentHandle[Any]"]  # with its workers


class RouterReplica:
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor
        self,
        models: list[Served],
        options: RouterOptions,
        ledger: str,
        admin_digest: str,
        api_options: ApiOptions,
        shares_ledger: bool,
    ) -> None:
        """It returns once it can answer. Until then, Serve keeps the router that it replaces."""
        await asyncio.to_thread(_check_proxy, api_options)
        context, store = serve.get_replica_context(), None
        cluster, router_id = context.app_name, context.replica_id.unique_id
        if ledger == IN_MEMORY:
            store = _session_file(f"{quote(cluster, safe='')}.db")
            ledger = store if shares_ledger else ledger
        service = RouterService(options, ledger, admin_digest, cluster, store, router_id)
        for plan, workers in models:
            service.models.offer(await service.link(plan, *_reaching(plan, workers)))
        guests = Guests(service, partial(_offers, cluster))
        await guests.start()
        routers = _handle(context.deployment, cluster)
        await service.peers.start(ray.util.get_node_ip_address(), partial(_endpoints, routers))
        log = _request_log() if options.log_requests else None
        await service.start(api_options, [plan.name for plan, _ in models], metrics, log)
        self._following, self._api_options = asyncio.create_task(guests.run()), api_options
        self._stopping: asyncio.Task[None] | None = None
        self._service = service
        self._probes = answer_probes("router", lambda: True, self.__del__)
        tune_process()
        self._freeing = asyncio.create_task(free_memory(self._held))

    def _held(self) -> Held:
        router = self._service.router
        return Held(
            router.models.open_requests().total() + self._service.monitor.num_unreported,
            router.buffers.held.total,
        )

    async def endpoint(self) -> Endpoint:
        return self._service.peers.endpoint

    async def status(self) -> tuple[bytes, ApiOptions]:
        """For whoever holds Ray's token, and perhaps no key or certificate."""
        return status_of(self._service.router).SerializeToString(), self._api_options

    async def check_health(self) -> None:
        if self._stopping and self._stopping.done():
            raise RuntimeError("the router was drained")

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._stopping = self._stopping or asyncio.create_task(self._stop())
            await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        self._following.cancel()
        await self._service.stop(self._api_options.drain_s)


class JoinedModels:
    """The front of an application that has workers alone. Routers find it by its name."""

    def __init__(self, version: str, models: list[Served]) -> None:
        self._version, self._models = version, models

    async def models(self) -> tuple[str, list[Served]]:
        return self._version, self._models


def joining(cluster: str) -> str:
    """The name of a JoinedModels deployment."""
    return f"joins-{quote(cluster, safe='')}"


async def _offers(cluster: str) -> dict[str, list[Offer] | None]:
    applications = (await asyncio.to_thread(serve.status)).applications
    offers: dict[str, list[Offer] | None] = {}
    for name, application in applications.items():
        listed = application.deployments  # none are, while it is being built anew
        if application.status == "DELETING" or (listed and joining(cluster) not in listed):
            continue
        try:
            answers = await _ask_all(_handle(joining(cluster), name), "models")
        except KeyError:  # it has no such deployment
            continue
        except (RayServeException, TimeoutError):
            answers = []
        offers[name] = None
        for version, models in sorted(answers, key=itemgetter(0))[-1:]:
            offers[name] = [Offer(version, x[0], *_reaching(*x)) for x in models]
    return offers


def _reaching(plan: ModelPlan, workers: "DeploymentHandle[Any]") -> tuple[Discover, Wake | None]:
    """A router uses only workers that have loaded the same files as it has."""

    async def wake() -> None:
        await workers.endpoint.remote(plan.source, plan.pins)

    discover = partial(_endpoints, workers, plan.source, plan.pins)
    return discover, wake if plan.scales_to_zero else None


async def _endpoints(deployment: "DeploymentHandle[Any]", *arguments: object) -> list[Endpoint]:
    return list(filter(None, await _ask_all(deployment, "endpoint", *arguments)))


async def _ask_all(deployment: "DeploymentHandle[Any]", method: str, *args: object) -> list[Any]:
    """The answers of the replicas that give one."""
    listing = deployment.broadcast(method, *args)
    answers = await listing.results_async(timeout_s=_LISTING_TIMEOUT_S, return_exceptions=True)
    return [x for x in answers if not isinstance(x, BaseException)]


@cache
def _handle(deployment: str, application: str) -> "DeploymentHandle[Any]":
    return serve.get_deployment_handle(deployment, application)


def _session_file(name: str) -> str:
    """A file that outlives this router, and no later Ray will open."""
    node_id = ray.get_runtime_context().get_node_id()
    socket = next(node["RayletSocketName"] for node in ray.nodes() if node["NodeID"] == node_id)
    return str(Path(socket).parents[1] / name)


def _request_log() -> Log:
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
