"""Starts a private Ray that talks to nobody, or joins one that exists."""

import atexit
import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from volery.protos.errors import SetupError, first_line


@contextlib.contextmanager
def ray_runtime(address: str | None) -> Iterator[None]:
    """Connect this process to Ray. Enter it before anything imports Ray, which reads its settings
    from the environment at import."""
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
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    import ray

    try:
        if address is None:
            _start_embedded()
        else:
            _join(address)
        yield
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        _reap(started)


def _start_embedded() -> None:
    """Ray probes cloud metadata addresses unless ~/ray_bootstrap_config.yaml names a provider.

    So its daemons get a private home with that file, and the actors get the real one back.
    """
    import ray

    home = os.environ.get("HOME") or str(Path.home())
    private = tempfile.TemporaryDirectory(prefix="volery-ray-")
    atexit.register(private.cleanup)
    (Path(private.name) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = private.name
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=128 << 20,  # tokens do not pass through it
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.ERROR,
        )
    finally:
        os.environ["HOME"] = home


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
