"""The cores and the memory that this process may use, which may be less than the machine has.

`taskset` limits the cores. A container, a systemd unit or a batch job limits both through a cgroup,
and then the limits of every cgroup above it hold too.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

import psutil

_PROC = Path("/proc/self")


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


@functools.cache
def usable_cores() -> int:
    """A quota is rounded down, as threads that exceed it are all stopped until its next period."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = []
    for group in _cgroups("cpu"):
        with contextlib.suppress(ValueError):  # there is none, or it is "max"
            quota, period = map(
                int, _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            )
            if quota > 0:
                quotas.append(max(quota // period, 1))
    return min([cores or 1, *quotas])


def usable_memory() -> Memory:
    """Cached files count as free, since the kernel drops them when it needs the room."""
    system = psutil.virtual_memory()
    total, free = system.total, system.available
    for group in _cgroups("memory"):
        with contextlib.suppress(ValueError):  # there is none, or it is "max"
            (limit,) = map(int, _words(group, "memory.max", "memory.limit_in_bytes"))
            words = _words(group, "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            held = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")  # v2, v1
            total = min(total, limit)
            free = min(free, max(limit - sum(stat.get(name, 0) for name in held), 0))
    return Memory(total, free)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, as far as they are mounted."""
    paths: dict[str, PurePath] = {}  # by controller; version 2 has one hierarchy, which names none
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePath(path))
    for line in _read(_PROC / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            own = paths.get("" if kind == "cgroup2" else controller)
            below = own.relative_to(root) if own and own.is_relative_to(root) else PurePath()
            yield from (Path(mount_point, level) for level in (below, *below.parents))


def _words(group: Path, *names: str) -> list[str]:
    """Of those of the files that exist. The two versions of cgroups name them differently."""
    return [word for name in names for word in _read(group / name).split()]


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
