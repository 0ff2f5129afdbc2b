"""The Serve application: a router, and workers that each own a share of a device, or several.

`build` is public. All else here is internal.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve

from volery.cluster.home import admin_key, ledger_location
from volery.cluster.layout import Layout, RayNode, plan_layout
from volery.cluster.preflight import Checked, preflight
from volery.cluster.settings import TLS_FILES, Settings, parse_settings
from volery.protos.api.errors import SetupError
from volery.router.accounts.records import key_digest
from volery.router.deployment import RouterReplica
from volery.router.options import ApiOptions, RouterOptions
from volery.workers.host import usable_cores
from volery.workers.options import EngineOptions
from volery.workers.serving.deployment import Worker, WorkerPlan

# Serve would count the tasks of a replica's event loop every 5 s, and no stream moves meanwhile.
_ROUTER_ACTOR: dict[str, Any] = {
    "num_cpus": 0,
    "runtime_env": {"env_vars": {"RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "86400"}},
}


def build(args: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run`, `serve deploy` and a RayService: `volery.cluster.app:build`.

    `args` are the settings of `volery serve`. Raises SetupError.
    """
    settings = replace(parse_settings(args), ray_address="auto")
    ledger = settings.ledger or os.environ.get("VOLERY_LEDGER")
    if settings.router_label and not (ledger and os.environ.get("VOLERY_ADMIN_KEY")):
        raise SetupError(  # they would be made as files, on whichever node this runs on
            "with router_label, set VOLERY_ADMIN_KEY and VOLERY_LEDGER on every node"
        )
    return build_application(preflight(settings), plan_layout(settings, ray_nodes()))


def ray_nodes() -> list[RayNode]:
    """`serve run` builds the application before it connects, so then only this machine is known."""
    if not ray.is_initialized():
        import torch

        return [RayNode(usable_cores(), torch.cuda.device_count())]
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [RayNode(x.get("CPU", 0), x.get("GPU", 0)) for x in resources]


def build_application(checked: Checked, layout: Layout, router_node: str = "") -> serve.Application:
    """The router goes on a node with its label, or else on `router_node`, or else on the head.

    Serve keeps these arguments, so a replica that starts later gets the same commits and template.
    """
    settings, pipelines = checked.settings, checked.pipelines
    settings.check_device(on_gpu=bool(layout.gpus))
    plan = WorkerPlan(
        model=checked.pins[settings.model],
        pins=checked.pins,
        options=replace(settings.part(EngineOptions), device="cuda" if layout.gpus else "cpu"),
        pipelines=pipelines,
        pipelines_only=settings.pipelines_only,
        compile=settings.compile,
        share=layout.memory_share,
        threads=layout.threads,
        ranks=settings.tensor_parallel,
        drain_s=settings.drain_s,
        stall_limit_s=settings.stall_limit_s,
    )
    common: dict[str, Any] = {
        "health_check_period_s": 2,
        "health_check_timeout_s": settings.heartbeat_limit_s,
        "graceful_shutdown_timeout_s": settings.drain_s + 10,
        "graceful_shutdown_wait_loop_s": 0.1,
        "logging_config": {"log_level": "WARNING", "enable_access_log": False},
    }
    if router_node:  # someone waits at a terminal for the cause
        common["max_constructor_retry_count"] = 2
    workers = serve.deployment(Worker).options(
        name="worker",
        max_surge_percent=settings.surge_percent,
        **_worker_count(settings, layout),
        **_worker_resources(settings, layout),
        **common,
    )
    router = serve.deployment(RouterReplica).options(
        name="router",
        max_surge_percent=100,  # the new one shares the ports before the old one drains
        ray_actor_options=_ROUTER_ACTOR | _router_place(settings, router_node),
        **common,
    )
    return router.bind(
        workers.bind(plan),
        settings.served_model_name or settings.model,
        plan.model,
        plan.pins,
        checked.chat_template,
        settings.part(RouterOptions),
        ledger_location(settings.ledger, settings.name),
        key_digest(admin_key()),
        pipelines,
        replace(settings.part(ApiOptions), **_tls_files(settings)),
    )


def _worker_count(settings: Settings, layout: Layout) -> dict[str, Any]:
    if settings.max_workers in (None, layout.workers):
        return {"num_replicas": layout.workers}
    targets = {"target_requests": settings.target_requests, "target_kv_use": settings.target_kv_use}
    policy = "volery.cluster.autoscaling:WorkerPolicy"
    scaling = {
        "min_replicas": layout.workers,
        "max_replicas": settings.max_workers,
        "upscale_delay_s": settings.scale_up_s,
        "downscale_delay_s": settings.scale_down_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 4,
        "policy": {"policy_function": policy, "policy_kwargs": targets},
    }
    return {"autoscaling_config": scaling}


def _worker_resources(settings: Settings, layout: Layout) -> dict[str, Any]:
    own = {"ray_actor_options": {"num_cpus": layout.cpus, "num_gpus": layout.gpus}}
    if settings.tensor_parallel == 1:
        return own
    bundle = {"GPU": layout.gpus} if layout.gpus else {"CPU": layout.cpus}
    bundles = [bundle] * settings.tensor_parallel
    return own | {"placement_group_bundles": bundles, "placement_group_strategy": "STRICT_PACK"}


def _router_place(settings: Settings, node: str) -> dict[str, Any]:
    if settings.router_label:
        key, _, value = settings.router_label.partition("=")
        return {"label_selector": {key: value}}
    if node:
        return {"label_selector": {"ray.io/node-id": node}}
    return {"resources": {"node:__internal_head__": 0.001}}


def _tls_files(settings: Settings) -> dict[str, Any]:
    """The router has another working directory."""
    files = {name: getattr(settings, name) for name in TLS_FILES}
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items() if file}
