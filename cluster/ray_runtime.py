"""Starts a private Ray that talks to nobody, or joins one that exists."""

import atexit
import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from volery.cluster.home import ray_token
from volery.protos.errors import SetupError, first_line

Ports = tuple[int | None, int | None]  # of the dashboard and of the metrics; None is any


class Monitoring(NamedTuple):
    dashboard_url: str
    metrics_url: str
    token_source: str
    session: Path

    def add_grafana_dashboard(self) -> None:
        """Beside Ray's own, once Ray has written those: it empties the folder first."""
        with contextlib.suppress(OSError):
            ours = files("volery.cluster.grafana") / "volery.json"
            (self.session / "metrics/grafana/dashboards" / ours.name).write_bytes(ours.read_bytes())


@contextlib.contextmanager
def ray_runtime(
    address: str | None, dashboard: Ports | None = None, **node: Any
) -> Iterator[Monitoring | None]:
    """Connect this process to Ray. Enter it before anything imports Ray, which reads its settings
    from the environment at import. The last two arguments are for a private Ray."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the kernels'
    if address is None:
        if "ray" in sys.modules:
            raise RuntimeError("Ray was imported before it could be confined to this machine")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # selects loopback, on Linux too
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's, about itself
        os.environ.setdefault("RAY_worker_niceness", "0")  # or the router waits for Ray's daemons
        os.environ["RAY_AUTH_MODE"] = "token"  # each replica has a port on every interface
        os.environ["RAY_AUTH_TOKEN"], token_source = ray_token()
    import ray

    try:
        if address is None:
            context = _start_embedded(dashboard, node)
            yield _monitoring(context, token_source) if context.dashboard_url else None
        else:
            _join(address)
            yield None
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        _reap(started)


def _start_embedded(dashboard: Ports | None, node: dict[str, Any]) -> Any:
    """Ray probes cloud metadata addresses unless ~/ray_bootstrap_config.yaml names a provider.

    So its daemons get a private home with that file, and the actors get the real one back.
    """
    import ray

    home = os.environ.get("HOME") or str(Path.home())
    private = tempfile.TemporaryDirectory(prefix="volery-ray-")
    atexit.register(private.cleanup)
    (Path(private.name) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = private.name
    dashboard_port, metrics_port = dashboard or (None, None)
    try:
        return ray.init(
            address="local",
            include_dashboard=bool(dashboard),
            dashboard_port=dashboard_port,
            _metrics_export_port=metrics_port or None,
            object_store_memory=128 << 20,  # tokens do not pass through it
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.ERROR,
            **node,
        )
    finally:
        os.environ["HOME"] = home


def _monitoring(context: Any, token_source: str) -> Monitoring:
    return Monitoring(
        f"http://{context.dashboard_url}",
        f"http://127.0.0.1:{context['metrics_export_port']}/metrics",
        token_source,
        Path(context["session_dir"]),
    )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises several types, by where the attempt ended
        raise SetupError(
            f"cannot join the Ray cluster at {address}: {first_line(error)}"
        ) from error


def _reap(processes: list[psutil.Process]) -> None:
    """Ray's shutdown signals its daemons, but does not wait for what they started."""
    _, alive = psutil.wait_procs(processes, timeout=3)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(alive, timeout=3)
