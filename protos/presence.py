"""How a pod's probe and its stop hook reach the replicas in it: through files. Internal.

They cannot go through Ray, whose head may lose its address first when a whole cluster is deleted.
Each replica keeps touching KIND-PID in VOLERY_RUN_FOLDER, and drains when drain-KIND appears.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

import psutil

from volery.protos.errors import SetupError

Kind = Literal["router", "worker"]

_PERIOD_S = 0.5


async def be_present(
    kind: Kind, healthy: Callable[[], bool], drain: Callable[[], Awaitable[None]]
) -> None:
    if not (folder := _folder()):
        return
    own = folder / f"{kind}-{os.getpid()}"
    try:
        while healthy() and not (folder / f"drain-{kind}").exists():
            own.touch()
            await asyncio.sleep(_PERIOD_S)
        await drain()
    finally:
        own.unlink(missing_ok=True)


def drain_node() -> None:
    """Returns once the replicas here have finished their work. Serve then replaces them."""
    if not (folder := _folder()):
        raise SetupError("set VOLERY_RUN_FOLDER, to the same folder here and for the Ray node")
    for kind in ("router", "worker"):  # a router's requests need their workers
        files = {x: int(x.name.partition("-")[2]) for x in folder.glob(f"{kind}-*")}
        (order := folder / f"drain-{kind}").touch()
        try:
            while any(file.exists() and psutil.pid_exists(pid) for file, pid in files.items()):
                time.sleep(_PERIOD_S / 5)
        finally:
            order.unlink(missing_ok=True)


def _folder() -> Path | None:
    if not (name := os.environ.get("VOLERY_RUN_FOLDER")):
        return None
    try:
        (folder := Path(name)).mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make VOLERY_RUN_FOLDER, {name}: {error.strerror}") from error
    return folder
