"""What runs side by side at a start, or after it, and what is left when that is cut short."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from volery.client import Client

from support.processes import FREE_PORTS, VOLERY, Served, python, volery
from support.servers import eventually

SMALL = "--device", "cpu", "--kv-tokens", "256", "--dashboard-port", "0"


def session_of(command):
    """The command lines of what it has started, even once it has ended."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == command.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(" ".join(process.cmdline()))
    return found


@contextlib.contextmanager
def serving(*arguments, env):
    command = [VOLERY, "serve", *map(str, arguments), *FREE_PORTS, *SMALL]
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | env}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def runs(command, program):
    return any(program in line for line in session_of(command))


def test_a_refusal_by_the_child_that_checks_is_one_line_and_leaves_nothing(tiny, fence):
    with serving(tiny[1], "--max-context", 10**7, env=fence.env) as command:
        (line,) = command.communicate(timeout=300)[1].splitlines()
        assert (command.returncode, session_of(command)) == (1, [])
    assert line.startswith("volery: max_context 10000000 is over the model's own")


CHECKS = """
import os, signal, threading, time
from volery.cluster import preflight
from volery.cluster.settings import Settings

def check(settings, weights):
    {}
    return ["passed"]

preflight._check_models, parent = check, os.getpid()
with preflight.preflight_in_background(Settings(model="m", ledger=":memory:")) as wait:
    print(*wait())
"""


@pytest.mark.parametrize(
    ("step", "printed"),
    [
        ("threading.Timer(600, print).start()", "passed\n"),
        ("threading.Timer(600, print).start(); 1 / 0", ""),
        ("os.kill(parent, signal.SIGKILL); time.sleep(600)", ""),
    ],
    ids=["its own thread", "its own thread and an error", "its parent's death"],
)
def test_the_child_that_checks_never_lingers(step, printed):
    """Its copy of standard output would keep this call waiting."""
    command = [sys.executable, "-c", CHECKS.format(step)]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == printed


@pytest.mark.slow
@pytest.mark.parametrize(("program", "status"), [("gcs_server", 130), ("dashboard.py", 0)])
def test_ctrl_c_while_a_part_starts_leaves_nothing(tiny, fence, program, status):
    with serving(tiny[1], env=fence.env) as command:
        eventually(lambda: runs(command, program), seconds=300)
        os.killpg(command.pid, signal.SIGINT)
        assert "Traceback" not in command.communicate(timeout=120)[1]
        assert (command.returncode, session_of(command)) == (status, [])


@pytest.mark.slow
def test_sigterm_while_ray_starts_is_the_commands_to_handle(tiny, fence):
    with serving(tiny[1], env=fence.env) as command:
        eventually(lambda: runs(command, "gcs_server"), seconds=300)
        command.terminate()
        assert "Traceback" not in command.communicate(timeout=120)[1]
        assert (command.returncode, session_of(command)) == (130, [])


@pytest.mark.slow
def test_a_cluster_outlives_a_dashboard_that_cannot_start(tiny, fence):
    env = fence.env | {"RAY_DASHBOARD_STARTUP_TIMEOUT_S": "0"}
    with Served(tiny[1], *SMALL, env=env) as served, Client(served.address) as client:
        eventually(lambda: "the cluster goes on without it" in served.log(), seconds=120)
        assert "cannot start Ray's dashboard: " in served.log()
        assert not runs(served.process, "dashboard.py")
        assert len(client.generate("a", max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.slow
def test_the_benchmark_gives_the_phases_and_the_processes(tiny, fence):
    result = volery(
        "bench", "start", tiny[1], "--rounds", 1, "--no-warm-up", "--json", env=fence.env
    )
    report = json.loads(result.stdout)
    ends, cpu = report["phase_ends_s"], report["process_cpu_s"]
    assert ends["deploying"] < ends["ready"] < ends["first_answer"] == report["first_answer_s"]
    assert all(cpu[name] for name in ("checks", "raylet", "ServeReplica:volery:worker"))
    assert sum(cpu.values()) == pytest.approx(report["cpu_s"])


def test_a_configuration_is_read_without_transformers_layers_and_leaves_them_whole():
    code = """
import sys
from volery.workers.models.config import parse_config
parse_config({"model_type": "llama"})
print("transformers.activations" in sys.modules)
from transformers.activations import ACT2FN
print("silu" in ACT2FN)
"""
    assert python(code).stdout.split() == ["False", "True"]
