"""Starts a private Ray that talks to nobody, or joins one that exists."""

import atexit
import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from functools import partialmethod
from importlib.resources import files
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from volery.client.proxies import exempt_loopback
from volery.cluster.home import ray_token, user_home
from volery.protos.api.errors import SetupError, first_line
from volery.workers.host import usable_cores

Ports = tuple[int | None, int | None]  # of the dashboard and of the metrics; None is any

# A Unix socket's path has at most 103 bytes, and Ray adds up to 80 to that of its temporary folder.
_LONGEST_TEMP_BYTES = 23
_SHORT_TEMP_FOLDERS = "/tmp", "/var/tmp", "/dev/shm"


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
    exempt_loopback()  # Ray's processes call the agents of their own node
    if address is None:
        if "ray" in sys.modules:
            raise RuntimeError("Ray was imported before it could be confined to this machine")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # selects loopback, on Linux too
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's, about itself
        os.environ.setdefault("RAY_worker_niceness", "0")  # or the router waits for Ray's daemons
        os.environ["RAY_AUTH_MODE"] = "token"  # each replica has a port on every interface
        os.environ["RAY_AUTH_TOKEN"], token_source = ray_token()
    failure = f"cannot join the Ray cluster at {address}" if address else "cannot start Ray"
    with _as_setup_error(failure):
        import ray

    try:
        with _as_setup_error(failure):
            if address is None:
                context = _start_embedded(dashboard, node)
                monitoring = _monitoring(context, token_source) if context.dashboard_url else None
            else:
                ray.init(address=address, logging_level=logging.ERROR)
                monitoring = None
        yield monitoring
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        _reap(started)


def _start_embedded(dashboard: Ports | None, node: dict[str, Any]) -> Any:
    """Ray probes cloud metadata addresses unless ~/ray_bootstrap_config.yaml names a provider.

    So its daemons get a private home with that file, and a temporary folder that their sockets fit
    in. The actors get the real ones back.
    """
    import ray
    from ray._private.parameter import RayParams

    real = {"HOME": str(user_home()), "TMPDIR": tempfile.gettempdir()}
    private = tempfile.TemporaryDirectory(prefix="volery-ray-")
    atexit.register(private.cleanup)
    (Path(private.name) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["RAY_TMPDIR"] = _short_path(os.environ.get("RAY_TMPDIR") or real["TMPDIR"])
    os.environ.update(HOME=private.name, TMPDIR=_short_path(real["TMPDIR"]))
    dashboard_port, metrics_port = dashboard or (None, None)
    node.setdefault("num_cpus", usable_cores())
    # ray.init always gives the dashboard's agent one port, and a second Ray then shows no logs.
    usual = RayParams.__init__
    RayParams.__init__ = partialmethod(usual, dashboard_agent_listen_port=0)  # type: ignore[method-assign, assignment]
    try:
        return ray.init(
            address="local",
            include_dashboard=bool(dashboard),
            dashboard_port=dashboard_port,
            _metrics_export_port=metrics_port or None,
            object_store_memory=128 << 20,  # tokens do not pass through it
            runtime_env={"env_vars": real},
            logging_level=logging.ERROR,
            **node,
        )
    finally:
        RayParams.__init__ = usual  # type: ignore[method-assign]
        os.environ.update(real)


def _short_path(name: str) -> str:
    """The folder itself, or a link to it if its path is too long for a socket's."""
    folder = Path(name).absolute()
    if len(bytes(folder)) <= _LONGEST_TEMP_BYTES:
        return str(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for parent in _SHORT_TEMP_FOLDERS:
        with contextlib.suppress(OSError):
            (link := Path(parent, f"volery-{secrets.token_urlsafe(5)}")).symlink_to(folder)
            atexit.register(link.unlink, missing_ok=True)
            return str(link)
    raise SetupError(f"{folder} is over {_LONGEST_TEMP_BYTES} bytes long; set a shorter TMPDIR")


def _monitoring(context: Any, token_source: str) -> Monitoring:
    return Monitoring(
        f"http://{context.dashboard_url}",
        f"http://127.0.0.1:{context['metrics_export_port']}/metrics",
        token_source,
        Path(context["session_dir"]),
    )


@contextlib.contextmanager
def _as_setup_error(failure: str) -> Iterator[None]:
    """Ray may log a cause, with its traceback, before it raises. So its log is held back."""
    log, held = logging.getLogger("ray"), BufferingHandler(sys.maxsize)
    own, log.handlers = log.handlers, [held]
    try:
        yield
    except Exception as error:  # Ray raises several types, by where the attempt ended
        logged = [x.getMessage().strip() for x in held.buffer if x.levelno >= logging.ERROR]
        cause = [x.partition("\n")[0] for x in logged[:1]]
        raise SetupError(": ".join([failure, *cause, first_line(error)])) from error
    finally:
        log.handlers = [*own, *(x for x in log.handlers if x is not held)]  # its import adds one
    for record in held.buffer:
        log.handle(record)


def _reap(processes: list[psutil.Process]) -> None:
    """Ray's shutdown signals its daemons, but does not wait for what they started."""
    _, alive = psutil.wait_procs(processes, timeout=3)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(alive, timeout=3)
