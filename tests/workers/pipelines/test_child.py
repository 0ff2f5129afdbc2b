"""The processes that compile: their priority, their time limit and their end."""

import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import psutil
import pytest

from volery.workers.pipelines.runtime.child import Child, JobFailed

from support.servers import eventually


def shell(command):
    return partial(subprocess.run, command, shell=True, check=True)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_runs_job_after_job_and_logs_a_failure(tmp_path):
    with closing(Child(idle=False)) as child:
        for name in "ab":
            child.run(shell(f"echo noise; echo $PPID > {tmp_path / name}"), 60, tmp_path / "log")
        assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() != f"{os.getpid()}\n"
        with pytest.raises(JobFailed, match=r"did not compile; its output is in .*log"):
            child.run(shell("echo the cause; false"), 60, tmp_path / "log")
    assert "the cause" in (tmp_path / "log").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_IDLE is Linux's")
def test_an_idle_childs_compilers_have_only_spare_time(tmp_path):
    code = "import os; print(os.sched_getscheduler(0), os.nice(0))"
    with closing(Child(idle=True)) as child:
        child.run(shell(f"{sys.executable} -c '{code}' > {tmp_path}/out"), 60, tmp_path / "log")
    assert (tmp_path / "out").read_text().split() == [str(os.SCHED_IDLE), "19"]


@pytest.mark.parametrize("hang", ["exec sleep 600", "while :; do :; done", "kill -STOP $$"])
def test_a_job_over_its_limit_is_ended_with_its_compilers(tmp_path, hang):
    with closing(Child(idle=False)) as child:
        child.run(partial(time.sleep, 0), 60, tmp_path / "log")
        with pytest.raises(JobFailed, match="took over 1 s"):
            child.run(shell(f"echo $$ > {tmp_path}/pid; {hang}"), 1, tmp_path / "log")
    eventually(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_a_child_and_its_compilers_end_with_a_parent_that_is_killed(tmp_path):
    pids = tmp_path / "pids"
    code = f"""
import functools, pathlib, signal, subprocess
from volery.workers.pipelines.runtime.child import Child
signal.signal(signal.SIGTERM, signal.SIG_IGN)
job = functools.partial(subprocess.run, "echo $$ $PPID > {pids}; exec sleep 600", shell=True)
Child(idle=False).run(job, 600, pathlib.Path("{tmp_path}/log"))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        started = eventually(lambda: pids.exists() and pids.read_text().split(), 120)
        parent.kill()
    eventually(lambda: all(is_gone(int(pid)) for pid in started))
