"""The limits of cgroups, from files laid out as the kernel's documentation describes them."""

import os

import pytest
import torch

from volery.workers import host
from volery.workers.devices import device_memory

V1 = "7 1 0:3 {root} {folder}/{name} rw shared:9 - cgroup cgroup rw,{name}"
V2 = "7 1 0:3 {root} {folder} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"
MB = 1 << 20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Puts this process, on 64 cores, in the cgroup /pod/job. `root` is the one that is mounted."""
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def write(mount, files, root="/"):
        names = ["cpu,cpuacct", "memory"] if mount == V1 else [""]
        mounts = [mount.format(root=root, folder=tmp_path, name=name) for name in names]
        files["mountinfo"] = "\n".join(["1 0 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
        files["cgroup"] = "\n".join(f"{i}:{name}:/pod/job" for i, name in enumerate(names))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    host.usable_cores.cache_clear()
    yield write
    host.usable_cores.cache_clear()


def v1_quota(group, quota_us):
    files = {"cpu.cfs_quota_us": quota_us, "cpu.cfs_period_us": 100_000}
    return {f"cpu,cpuacct/{group}/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("mount", "files", "root", "cores"),
    [
        (V2, {}, "/", 64),
        (V2, {"pod/job/cpu.max": "max 100000"}, "/", 64),
        (V2, {"pod/job/cpu.max": "250000 100000"}, "/", 2),
        (V2, {"pod/job/cpu.max": "10000 100000"}, "/", 1),
        (V2, {"pod/job/cpu.max": "9000000 100000"}, "/", 64),
        (V2, {"pod/job/cpu.max": "800000 100000", "pod/cpu.max": "150000 50000"}, "/", 3),
        (V2, {"pod/other/cpu.max": "100000 100000"}, "/", 64),
        (V1, v1_quota("pod/job", -1), "/", 64),
        (V1, v1_quota("pod/job", -1) | v1_quota("pod", 400_000), "/", 4),
        (V1, v1_quota(".", 500_000), "/pod/job", 5),  # as Docker mounts it
    ],
)
def test_the_cores_are_those_of_the_tightest_quota(cgroups, mount, files, root, cores):
    cgroups(mount, files, root)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("mount", "files"),
    [
        (
            V2,
            {
                "pod/job/memory.max": "max",
                "pod/memory.max": 100 * MB,
                "pod/memory.stat": f"anon {30 * MB}\nfile {65 * MB}\nshmem {10 * MB}",
            },
        ),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/pod/job/memory.limit_in_bytes": 100 * MB,
                "memory/pod/job/memory.stat": f"total_cache {50 * MB}\ntotal_rss {40 * MB}",
            },
        ),
    ],
)
def test_a_worker_counts_on_what_the_others_in_its_cgroup_leave(cgroups, mount, files):
    cgroups(mount, files)
    assert device_memory(torch.device("cpu"))[:2] == (100 * MB, 60 * MB)
