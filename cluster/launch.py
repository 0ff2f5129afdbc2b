"""Brings a cluster up, waits until it can answer, and takes it down again."""

import contextlib
import logging
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from volery.client import Status, results
from volery.cluster.layout import plan_layouts
from volery.cluster.preflight import Checked, preflight_in_background
from volery.cluster.ray_runtime import Monitoring, ray_runtime
from volery.cluster.settings import Settings
from volery.common.imports import lasting_imports
from volery.protos.api.address import join_address, reachable_host
from volery.protos.api.errors import SetupError
from volery.protos.volery_pb2 import StatusResponse
from volery.router.api.tls import ssl_context
from volery.router.options import ApiOptions

logger = logging.getLogger(__name__)

_LINK_TIMEOUT_S = 60


class Cluster(NamedTuple):
    address: str
    url: str
    status: Status
    start_dashboard: Callable[[], Monitoring] | None  # it takes seconds, so it is left for last


@contextlib.contextmanager
def launch(settings: Settings) -> Iterator[Cluster]:
    """The faults that can be found without Ray are found before it starts, in seconds.

    Leaving the block without an exception drains the cluster.
    """
    if settings.join and not settings.ray_address:
        raise SetupError("join needs the ray_address of that cluster")
    if not settings.join:
        ssl_context(settings)
        settings = with_ports(settings)
    ports = settings.dashboard_port, settings.metrics_port
    with contextlib.ExitStack() as stack:
        checked = stack.enter_context(preflight_in_background(settings))
        for port in () if settings.join else (settings.grpc_port, settings.http_port):
            stack.enter_context(held_port(settings.host, port))
        # Only Linux lets the dashboard bind beside the holder, as it does not set SO_REUSEPORT.
        if settings.dashboard_port and sys.platform == "linux":
            stack.enter_context(held_port("127.0.0.1", settings.dashboard_port))
        models: list[Checked] = []

        def before_start() -> None:
            with lasting_imports():  # while the checks run
                import_module("volery.cluster.app")
            models.extend(checked())
            logger.info("joining Ray" if settings.ray_address else "starting Ray")

        dashboard = ports if settings.dashboard else None
        runtime = ray_runtime(settings.ray_address, dashboard, before_start)
        start_dashboard = stack.enter_context(runtime)
        status, api = stack.enter_context(_deployed(settings, models))
        host = reachable_host(api.host)
        url = f"http{'s' * bool(api.tls_cert)}://{join_address(host, api.http_port)}"
        yield Cluster(join_address(host, api.grpc_port), url, status, start_dashboard)


def with_ports(settings: Settings) -> Settings:
    """The router would share a busy port without a word, so try each with a plain socket first."""
    for name in ("dashboard_port", "metrics_port"):
        if getattr(settings, name):
            _probe(replace(settings, host="127.0.0.1"), name).close()
    with _probe(settings, "grpc_port") as first, _probe(settings, "http_port") as second:
        return replace(
            settings, grpc_port=first.getsockname()[1], http_port=second.getsockname()[1]
        )


@contextlib.contextmanager
def held_port(host: str, port: int) -> Iterator[None]:
    """Ray's processes are given ports at random, and one could get this before the router has it.

    A socket that is bound and does not listen keeps them off, and takes none of the router's calls.
    """
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    with socket.socket(family) as holder:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        with contextlib.suppress(OSError):  # it has just been taken, as the router will report
            holder.bind((host, port))
        yield


def _probe(settings: Settings, name: str) -> socket.socket:
    host, port = settings.host, getattr(settings, name)
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {join_address(host, port)}: {error.strerror}; "
            f"choose another {name} or host"
        ) from error


@contextlib.contextmanager
def _deployed(settings: Settings, models: list[Checked]) -> Iterator[tuple[Status, ApiOptions]]:
    import ray
    from ray import serve

    from volery.cluster.app import build_application, ray_nodes

    layouts = plan_layouts([x.settings for x in models], ray_nodes())
    node = ray.get_runtime_context().get_node_id()
    application = build_application(settings, models, layouts, node)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    if settings.name in (running := serve.status().applications):
        raise SetupError(f"this Ray cluster already runs {settings.name!r}; choose another name")
    workers = {x.settings.served_name: y.workers for x, y in zip(models, layouts, strict=True)}
    if settings.join:
        if settings.join not in running or "router" not in running[settings.join].deployments:
            raise SetupError(f"join: this Ray runs no Volery cluster called {settings.join!r}")
        status, _ = _ask(serve.get_app_handle(settings.join))[0]
        if taken := workers.keys() & {x.name for x in status.models}:
            raise SetupError(f"{settings.join} serves {min(taken)}; give a served_model_name")
    for model, layout in zip(models, layouts, strict=True):
        logger.info("loading %s on %d worker(s)", model.settings.model, layout.workers)
    drains = bool(settings.ray_address)  # after an error or Ctrl-C, an embedded one goes down whole
    try:
        target = serve.RunTarget(application, name=settings.name, route_prefix=None)
        serve.run_many([target], wait_for_applications_running=False)
        _wait_for_replicas(settings.name)
        routers = serve.get_app_handle(settings.join or settings.name)
        yield _wait_for_links(routers, workers, settings.routers)
        drains = True
    finally:
        if drains:
            serve.delete(settings.name)


def _wait_for_replicas(name: str) -> None:
    """Serve itself would look only once a second."""
    from ray import serve

    while (found := serve.status().applications.get(name)) and found.status != "RUNNING":
        if found.status == "DEPLOY_FAILED":
            reports = [found.message, *(x.message for x in found.deployments.values())]
            raise SetupError(_root_cause("\n".join(reports)))
        time.sleep(0.25)
    if not found:
        raise SetupError(f"{name} was deleted from Ray while it started")


def _root_cause(reports: str) -> str:
    """Serve reports a replica's failure as the text of its traceback."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", reports)
    if ours := re.findall(r"SetupError: (.+)", text):
        return ours[-1]
    last = re.findall(r"^[\w.]+(?:Error|Exception): .+", text, re.MULTILINE)
    return f"a replica failed to start: {last[-1] if last else text.splitlines()[0]}"


def _wait_for_links(routers: Any, workers: dict[str, int], count: int) -> tuple[Status, ApiOptions]:
    """Until each router has those models' workers, and knows the other routers."""

    def is_whole(status: Status) -> bool:
        linked = {x.name: x.workers for x in status.models}
        return len(status.routers) >= count and all(
            linked.get(x, -1) >= workers[x] for x in workers
        )

    deadline = time.monotonic() + _LINK_TIMEOUT_S
    while time.monotonic() < deadline:
        answers = _ask(routers)
        if all(is_whole(status) for status, _ in answers):
            return answers[0]
        time.sleep(0.1)
    raise SetupError(f"the routers could not reach all {sum(workers.values())} worker(s)")


def _ask(routers: Any) -> list[tuple[Status, ApiOptions]]:
    answers = routers.broadcast("status").results(timeout_s=_LINK_TIMEOUT_S)
    return [(results.status(StatusResponse.FromString(reply)), api) for reply, api in answers]
