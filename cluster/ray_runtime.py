"""Starts a private Ray that talks to nobody, or joins one that exists."""

import atexit
import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from importlib.resources import files
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil

from volery.client.proxies import exempt_loopback
from volery.cluster.home import ray_token, user_home
from volery.cluster.signals import signals_deferred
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


@contextlib.contextmanager
def ray_runtime(
    address: str | None,
    dashboard: Ports | None = None,
    before_start: Callable[[], object] = lambda: None,
    **node: Any,
) -> Iterator[Callable[[], Monitoring] | None]:
    """Connect this process to Ray. Enter it before anything imports Ray, which reads its settings
    from the environment at import. `before_start` may import it, and `dashboard` and `node` are for
    a private Ray.

    With `dashboard`, it gives a function that starts the dashboard, or raises SetupError. Call it
    on the main thread: Ray's processes end with the thread that started them."""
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
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # it would log the dashboard's start
        for name in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
            os.environ.setdefault(name, "0")  # such a process lacks the actors' environment
        os.environ["RAY_AUTH_MODE"] = "token"  # each replica has a port on every interface
        os.environ["RAY_AUTH_TOKEN"], token_source = ray_token()
    failure = f"cannot join the Ray cluster at {address}" if address else "cannot start Ray"
    with _as_setup_error(failure):
        import ray
    before_start()

    try:
        with _as_setup_error(failure):
            if address is None:
                start_dashboard = partial(_start_embedded(dashboard, node), token_source)
            else:
                _init(address=address)
        yield start_dashboard if address is None and dashboard else None
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        _reap(started)


def _init(**options: Any) -> None:
    """Ray's own SIGTERM handler would displace the command's, and may lose the signal."""
    import ray

    with patch("ray._private.utils.set_sigterm_handler"):
        ray.init(logging_level=logging.ERROR, **options)


def _start_embedded(dashboard: Ports | None, node: dict[str, Any]) -> Callable[[str], Monitoring]:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    os.environ["RAY_TMPDIR"] = _short_path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    dashboard_port, metrics_port = dashboard or (None, None)
    node.setdefault("num_cpus", usable_cores())
    # ray.init always gives the dashboard's agent one port, and a second Ray then shows no logs.
    any_port = partialmethod(RayParams.__init__, dashboard_agent_listen_port=0)
    # It also waits seconds for the dashboard's process before it starts the node, and has one even
    # with no dashboard, for usage statistics alone.
    with (
        signals_deferred(),
        _private_home() as real,
        patch.object(RayParams, "__init__", any_port),
        patch.object(Node, "start_api_server", autospec=True) as held_back,
    ):
        _init(
            address="local",
            include_dashboard=bool(dashboard),
            dashboard_port=dashboard_port,
            _metrics_export_port=metrics_port or None,
            object_store_memory=128 << 20,  # tokens do not pass through it
            runtime_env={"env_vars": real},
            **node,
        )
    (head,), options = held_back.call_args
    return partial(_start_dashboard, head, options)


@contextlib.contextmanager
def _private_home() -> Iterator[dict[str, str]]:
    """Ray probes cloud metadata addresses unless ~/ray_bootstrap_config.yaml names a provider.

    So its daemons get a private home with that file, and a temporary folder that their sockets fit
    in. This gives the real ones, for the actors.
    """
    private = tempfile.TemporaryDirectory(prefix="volery-ray-")
    atexit.register(private.cleanup)
    (Path(private.name) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    real = {"HOME": str(user_home()), "TMPDIR": tempfile.gettempdir()}
    os.environ.update(HOME=private.name, TMPDIR=_short_path(real["TMPDIR"]))
    try:
        yield real
    finally:
        os.environ.update(real)


def _start_dashboard(head: Any, options: dict[str, Any], token_source: str) -> Monitoring:
    others = {*psutil.Process().children()}
    try:
        with signals_deferred(), _private_home(), _as_setup_error("cannot start Ray's dashboard"):
            head.start_api_server(**options)
    except BaseException:  # Ray does not know of the process yet, and would not stop it
        for process in {*psutil.Process().children()} - others:
            with contextlib.suppress(psutil.NoSuchProcess):
                _reap([process, *process.children(recursive=True)], patience_s=0)
        raise
    with contextlib.suppress(OSError):  # only now, as the dashboard empties this folder first
        ours = files("volery.cluster.grafana") / "volery.json"
        folder = Path(head.get_session_dir_path(), "metrics/grafana/dashboards")
        (folder / ours.name).write_bytes(ours.read_bytes())
    metrics_url = f"http://127.0.0.1:{head.metrics_export_port}/metrics"
    return Monitoring(f"http://{head.webui_url}", metrics_url, token_source)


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


def _reap(processes: list[psutil.Process], patience_s: float = 3) -> None:
    """Ray's shutdown signals its daemons, but does not wait for what they started."""
    _, alive = psutil.wait_procs(processes, timeout=patience_s)
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(alive, timeout=3)
