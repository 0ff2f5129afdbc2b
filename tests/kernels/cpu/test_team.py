"""The kernels' threads on a machine that has fewer free cores than threads."""

import ctypes
import json
import subprocess
from pathlib import Path

import pytest

from support.paths import ROOT
from support.processes import python

CSRC = ROOT / "kernels/cpu/csrc"

SHARE_ONE_CORE = """
import json, os, threading, psutil, torch
from volery.kernels.cpu.kernels import CpuKernels
kernels = CpuKernels()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
torch.set_num_threads(2)
x, weight = torch.randn(8, 512), kernels.pack(torch.randn(1024, 512))
first = kernels.linear(x, weight, 1024)

def seconds():
    threads = psutil.Process().threads()
    own = [t.id == threading.get_native_id() for t in threads]
    return torch.tensor([
        sum(t.user_time + t.system_time for t, x in zip(threads, own) if x == wanted)
        for wanted in (True, False)
    ])

before, same = seconds(), True
while (seconds() - before).sum() < 2:
    same &= all(torch.equal(kernels.linear(x, weight, 1024), first) for _ in range(20))
print(json.dumps([*(seconds() - before).tolist(), same]))
"""

needs_schedstat = pytest.mark.skipif(
    not Path("/proc/thread-self/schedstat").exists(), reason="needs Linux's count of waits"
)


@needs_schedstat
def test_a_thread_that_has_no_core_of_its_own_is_left_out():
    """Otherwise each takes half of the core, and spends it waiting for the other."""
    result = python(SHARE_ONE_CORE, GOMP_SPINCOUNT="300000")  # the default, outside the tests
    caller_s, helper_s, same_results = json.loads(result.stdout)
    assert helper_s < caller_s / 2
    assert same_results


def test_torch_gets_no_more_threads_than_the_usable_cores_and_then_its_own_back():
    import torch

    from volery.kernels.cpu.kernels import CpuKernels, torch_on_kernel_threads

    CpuKernels()
    own = torch.get_num_threads()
    with pytest.raises(KeyError), torch_on_kernel_threads(cores=1):
        assert torch.get_num_threads() == 1
        raise KeyError
    assert torch.get_num_threads() == own


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """The team's size at each review, given the cores that are free at each."""
    library = tmp_path_factory.mktemp("team") / "team.so"
    source = """
#include "team_size.h"
extern "C" void simulate(int most, int reviews, const int* free, int* sizes) {
  volery::TeamSize team;
  for (int i = 0; i < reviews; ++i) {
    sizes[i] = team.of(most);
    team.review(i * team.kPeriodSeconds, most, std::max(sizes[i] - free[i], 0));
  }
}"""
    command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{CSRC}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)

    def run(most, free):
        array = ctypes.c_int * len(free)
        ctypes.CDLL(library).simulate(most, len(free), array(*free), sizes := array())
        return list(sizes)

    return run


@pytest.mark.parametrize(("most", "free"), [(2, 1), (2, 0), (8, 5), (64, 63), (64, 20)])
def test_the_team_follows_the_free_cores_down_and_up(simulate, most, free):
    sizes = simulate(most, [most] * 100 + [free] * 1000 + [most] * 100)
    assert set(sizes[:100]) == set(sizes[-48:]) == {most}  # fifty reviews are a second
    assert sizes[100:1100].count(max(free, 1)) > 850


def test_a_short_burst_costs_little_however_often_it_comes(simulate):
    assert simulate(2, ([1] + [2] * 9) * 100).count(1) <= 200
