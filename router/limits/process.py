"""Settings and chores for a process that is a router and nothing else."""

import asyncio
import contextlib
import ctypes
import gc
import itertools
import os
import resource
import sys
from collections.abc import Callable
from typing import NamedTuple

import psutil

_NEVER = 1 << 30
_FEW_REQUESTS, _FEW_BYTES = 2048, 32 << 20  # a full collection then takes tens of milliseconds
_GROWTH_BYTES, _URGENT_GROWTH_BYTES = 16 << 20, 2 << 30
_SWOLLEN_BYTES, _SWOLLEN_PERIOD_S = 64 << 20, 10


def tune_process() -> None:
    """Call it once the router has started, and then keep `free_memory` running.

    A full collection would walk all that transformers has imported, and stall every stream.
    """
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the kernels'
    gc.collect()
    gc.freeze()
    gc.set_threshold(5_000, 2, _NEVER)
    sys.setswitchinterval(0.001)  # the loop waits so long for a busy thread, at each system call
    allow_many_connections()


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would let idle clients shut out the rest."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Held(NamedTuple):
    requests: int  # that are open, or have ended and are not yet in the metrics
    size: int  # of the large ones, in bytes


async def free_memory(held: Callable[[], Held]) -> None:
    """Collects old garbage, and hands back to the system what large requests have left free.

    A full collection walks every request while no stream moves, so it waits until few are held.
    """
    process, trim = psutil.Process(), getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
    least = at_start = process.memory_info().rss
    for second in itertools.count(1):
        await asyncio.sleep(1)
        size = process.memory_info().rss
        least = min(least, size)
        now = held()
        calm = now.requests <= _FEW_REQUESTS and now.size <= _FEW_BYTES
        swollen = size > at_start + _SWOLLEN_BYTES
        grown = size > least + (_GROWTH_BYTES if calm else _URGENT_GROWTH_BYTES)
        if grown or (calm and swollen and not second % _SWOLLEN_PERIOD_S):
            gc.collect()
            least = size
        if trim and swollen:
            await asyncio.to_thread(trim, 0)
