"""The Serve application: a router, and workers that each own a share of a device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray import serve

from volery.cluster.home import admin_key, ledger_location
from volery.cluster.settings import TLS_FILES, Settings
from volery.protos.errors import SetupError
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.accounts.records import key_digest
from volery.router.deployment import RouterReplica
from volery.router.options import FrontOptions, RouterOptions
from volery.workers.deployment import Worker
from volery.workers.engine.options import EngineOptions


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Layout:
    """How many workers there are, and what each of them gets."""

    workers: int
    gpus: float
    cpus: float  # reserved from Ray
    threads: int
    memory_share: float  # of its GPU, or of its machine's memory


def plan_layout(settings: Settings, nodes: Sequence[Node]) -> Layout:
    """An embedded cluster cannot grow, so a layout that does not fit it is refused."""
    gpus = sum(node.gpus for node in nodes)
    embedded = settings.ray_address is None
    if settings.device == "cuda" or (settings.device == "auto" and gpus):
        fit = int(gpus) * int(1 / settings.gpus_per_worker + 1e-9)
        workers = settings.workers or max(fit, 1)
        if embedded and workers > fit:
            raise SetupError(
                f"{workers} worker(s) with {settings.gpus_per_worker:g} GPU each do not fit "
                f"{gpus:g} GPU(s); lower workers or gpus_per_worker, or set device to cpu"
            )
        threads = settings.cpus_per_worker or 1
        return Layout(workers, settings.gpus_per_worker, 0, threads, settings.gpus_per_worker)

    workers = settings.workers or 1
    cores = [node.cpus for node in nodes if node.cpus] or [1]
    share = min(cores) / math.ceil(workers / len(cores))
    threads = settings.cpus_per_worker or max(1, int(share))
    # Ray reserves whole CPUs or a part of one. Workers may outnumber the cores.
    cpus = min(threads, int(share) or math.floor(share * 1000) / 1000)
    return Layout(
        workers, 0, cpus, threads, min(1, cpus / min(cores)) if len(cores) > 1 else 1 / workers
    )


def _tls_files(settings: Settings) -> dict[str, Any]:
    """The router has another working directory."""
    files = {name: getattr(settings, name) for name in TLS_FILES}
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items() if file}


def build_application(
    settings: Settings, pipelines: list[PipelineSpec], layout: Layout, router_node: str
) -> serve.Application:
    """`router_node` is the id of the Ray node whose address the clients were given."""
    folder = Path(settings.model).expanduser()
    source = str(folder.resolve()) if folder.is_dir() else settings.model
    options = replace(settings.part(EngineOptions), device="cuda" if layout.gpus else "cpu")
    common: dict[str, Any] = {
        "health_check_period_s": 2,
        "health_check_timeout_s": settings.heartbeat_limit_s,
        "graceful_shutdown_timeout_s": settings.drain_s + 10,
        "graceful_shutdown_wait_loop_s": 0.1,
        "max_constructor_retry_count": 2,
        "logging_config": {"log_level": "WARNING", "enable_access_log": False},
    }
    workers = serve.deployment(Worker).options(
        name="worker",
        num_replicas=layout.workers,
        ray_actor_options={"num_cpus": layout.cpus, "num_gpus": layout.gpus},
        **common,
    )
    router = serve.deployment(RouterReplica).options(
        name="router",
        max_surge_percent=100,  # the new one shares the ports before the old one drains
        ray_actor_options={"num_cpus": 0, "label_selector": {"ray.io/node-id": router_node}},
        **common,
    )
    handle = workers.bind(
        source,
        options,
        pipelines,
        settings.pipelines_only,
        layout.memory_share,
        layout.threads,
        settings.drain_s,
        settings.stall_limit_s,
    )
    return router.bind(
        handle,
        settings.served_model_name or settings.model,
        source,
        settings.part(RouterOptions),
        ledger_location(settings.ledger, settings.name),
        key_digest(admin_key()),
        pipelines,
        replace(settings.part(FrontOptions), **_tls_files(settings)),
    )
