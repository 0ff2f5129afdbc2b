"""How a pod's probe and its stop hook reach the replicas in it: through files.

They cannot go through Ray, whose head may lose its address first when a whole cluster is deleted.
Each replica keeps touching KIND-PID in VOLERY_RUN_FOLDER, and drains at drain-KIND-PID.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

import psutil

from volery.protos.api.errors import SetupError

Kind = Literal["router", "worker"]

_PERIOD_S = 0.5


def answer_probes(
    kind: Kind, healthy: Callable[[], bool], drain: Callable[[], Awaitable[None]]
) -> asyncio.Task[None] | None:
    """Keep the task. Raises SetupError at once for a folder that cannot be used."""
    if not (folder := _folder()):
        return None
    own = folder / f"{kind}-{os.getpid()}"
    _order_for(own).unlink(missing_ok=True)  # an earlier process had this id

    async def stay() -> None:
        try:
            while healthy() and not _order_for(own).exists():
                own.touch()
                await asyncio.sleep(_PERIOD_S)
            await drain()
        finally:
            own.unlink(missing_ok=True)
            _order_for(own).unlink(missing_ok=True)

    return asyncio.create_task(stay())


def drain_node() -> None:
    """Returns once the replicas here have finished their work. Serve then replaces them."""
    if not (folder := _folder()):
        raise SetupError("set VOLERY_RUN_FOLDER, to the same folder here and for the Ray node")
    for kind in ("router", "worker"):  # a router's requests need their workers
        files = {x: int(x.name.partition("-")[2]) for x in folder.glob(f"{kind}-*")}
        for file in files:
            _order_for(file).touch()
        while any(file.exists() and psutil.pid_exists(pid) for file, pid in files.items()):
            time.sleep(_PERIOD_S / 5)


def _order_for(file: Path) -> Path:
    return file.with_name(f"drain-{file.name}")


def _folder() -> Path | None:
    if not (name := os.environ.get("VOLERY_RUN_FOLDER")):
        return None
    try:
        (folder := Path(name)).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make VOLERY_RUN_FOLDER, {name}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise SetupError(f"cannot write to VOLERY_RUN_FOLDER, {name}")
    return folder
