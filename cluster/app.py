"""The Serve application: routers, and each model's workers.

`build` is public. All else here is internal.
"""

import os
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve

from volery.cluster.flags.keys import with_environment_key
from volery.cluster.home import admin_key, ledger_location
from volery.cluster.layout import Layout, RayNode, plan_layouts
from volery.cluster.preflight import Checked, preflight
from volery.cluster.settings import TLS_FILES, Settings, by_name, parse_settings
from volery.protos.api.errors import SetupError
from volery.router.accounts.records import key_digest
from volery.router.deployment import JoinedModels, RouterReplica, joining
from volery.router.options import ApiOptions, RouterOptions
from volery.router.served_model import ModelPlan
from volery.workers.host import usable_cores
from volery.workers.options import EngineOptions
from volery.workers.serving.deployment import Worker, WorkerPlan


def build(args: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run`, `serve deploy` and a RayService: `volery.cluster.app:build`.

    `args` are the settings of `volery serve`. Raises SetupError.
    """
    settings = replace(parse_settings(with_environment_key(by_name(args))), ray_address="auto")
    ledger = settings.ledger or os.environ.get("VOLERY_LEDGER")
    if settings.routers > 1 and not (settings.grpc_port and settings.http_port):
        raise SetupError("several routers share their ports, so neither can be 0")
    if (
        settings.router_label
        and not settings.join
        and not (ledger and os.environ.get("VOLERY_ADMIN_KEY"))
    ):
        raise SetupError(  # they would be made as files, on whichever node this runs on
            "with router_label, set VOLERY_ADMIN_KEY and VOLERY_LEDGER on every node"
        )
    models = preflight(settings)
    layouts = plan_layouts([x.settings for x in models], ray_nodes())
    return build_application(settings, models, layouts)


def ray_nodes() -> list[RayNode]:
    """`serve run` builds the application before it connects, so then only this machine is known."""
    if not ray.is_initialized():
        import torch

        return [RayNode(usable_cores(), torch.cuda.device_count())]
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [RayNode(x.get("CPU", 0), x.get("GPU", 0)) for x in resources]


def build_application(
    settings: Settings, models: Sequence[Checked], layouts: Sequence[Layout], router_node: str = ""
) -> serve.Application:
    """The routers go on nodes with their label, or else on `router_node`, or else on the head.

    Serve keeps these arguments, so a replica that starts later gets the same commits and template.
    """
    served: list[tuple[ModelPlan, serve.Application]] = []
    for checked, layout in zip(models, layouts, strict=True):
        plan = ModelPlan(
            name=checked.settings.served_name,
            aliases=checked.settings.served_names[1:],
            source=checked.pins[checked.settings.model],
            pins=checked.pins,
            chat_template=checked.chat_template,
            options=checked.settings.part(RouterOptions),
            pipelines=checked.pipelines,
            adapters=checked.adapters,
            is_first=not (served or settings.join),
            scales_to_zero=not layout.workers,
        )
        common = _common_options(checked.settings, router_node)
        name = f"worker-{_slug(plan.name)}" if served else "worker"
        served.append((plan, _workers(checked, layout, name=name, **common)))

    common = _common_options(settings, router_node)
    if settings.join:
        joined = serve.deployment(JoinedModels).options(
            name=joining(settings.join),
            ray_actor_options={"num_cpus": 0} | _on_node(router_node),
            **common,
        )
        return joined.bind(str(time.time_ns()), served)
    # A new router shares the ports before the old one drains. Routers that have a node each take
    # turns instead.
    apart = settings.routers > 1 and settings.router_label
    placing: dict[str, Any] = {"max_replicas_per_node": 1} if apart else {"max_surge_percent": 100}
    router = serve.deployment(RouterReplica).options(
        name="router",
        num_replicas=settings.routers,
        **placing,
        ray_actor_options=_router_actor(settings) | _router_place(settings, router_node),
        **common,
    )
    return router.bind(
        served,
        settings.part(RouterOptions),
        ledger_location(settings.ledger, settings.name),
        key_digest(admin_key()),
        replace(settings.part(ApiOptions), **_tls_files(settings)),
        shares_ledger=settings.routers > 1,
    )


def _common_options(settings: Settings, router_node: str) -> dict[str, Any]:
    return {
        "health_check_period_s": 2,
        "health_check_timeout_s": settings.heartbeat_limit_s,
        "graceful_shutdown_timeout_s": settings.drain_s + 10,
        "graceful_shutdown_wait_loop_s": 0.1,
        "logging_config": {"log_level": "WARNING", "enable_access_log": False},
    } | ({"max_constructor_retry_count": 2} if router_node else {})  # someone waits at a terminal


def _slug(model: str) -> str:
    """Serve puts a deployment's name in those of files."""
    return (
        f"{re.sub(r'[^A-Za-z0-9.]+', '-', model)[-40:].strip('-')}-{zlib.crc32(model.encode()):08x}"
    )


def _workers(checked: Checked, layout: Layout, **options: Any) -> serve.Application:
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
    options |= _worker_count(settings, layout) | _worker_resources(settings, layout)
    workers = serve.deployment(Worker).options(max_surge_percent=settings.surge_percent, **options)
    return workers.bind(plan)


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


def _router_actor(settings: Settings) -> dict[str, Any]:
    # Serve would count the event loop's tasks every 5 s, and no stream moves meanwhile.
    env = {"RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "86400"}
    if settings.otlp_traces_endpoint:  # a Ray that was joined has an environment of its own
        env |= {name: x for name, x in os.environ.items() if name.startswith("OTEL_")}
    return {"num_cpus": 0, "runtime_env": {"env_vars": env}}


def _router_place(settings: Settings, node: str) -> dict[str, Any]:
    if settings.router_label:
        key, _, value = settings.router_label.partition("=")
        return {"label_selector": {key: value}}
    return _on_node(node)


def _on_node(node: str) -> dict[str, Any]:
    """With none, on the head."""
    if node:
        return {"label_selector": {"ray.io/node-id": node}}
    return {"resources": {"node:__internal_head__": 0.001}}


def _tls_files(settings: Settings) -> dict[str, Any]:
    """The router has another working directory."""
    files = {name: getattr(settings, name) for name in TLS_FILES}
    return {name: str(Path(file).expanduser().absolute()) for name, file in files.items() if file}
