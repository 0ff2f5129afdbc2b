"""`volery bench start`: when each phase of a start ends, and which processes use the CPU."""

import contextlib
import os
import re
import sys
import threading
import time
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import psutil
from rich.table import Table

from volery.bench.harness.child import served
from volery.client import Client
from volery.protos.api.errors import SetupError

Report = dict[str, Any]

_PHASES = {
    "deploying": "the checks have passed, and Ray and Serve run",
    "ready": "the router and the workers run",
    "first_answer": "the first answer",
    "dashboard": "the dashboard is open",
}
_DASHBOARD_WAIT_S = 120


class _Start(NamedTuple):
    phases: dict[str, float]  # when each ended, in seconds from the command
    cpu: dict[str, float]  # seconds until the first answer, by the name of the process


def run_benchmark(model: str, rounds: int, warm_up: bool) -> Report:
    """The warm-up fetches the model and builds the kernels."""
    starts = [_time_start(model) for _ in range(warm_up + rounds)][warm_up:]
    phases = {name: median(x.phases[name] for x in starts) for name in _PHASES}
    names = {name for x in starts for name in x.cpu}
    cpu = {name: median(x.cpu.get(name, 0) for x in starts) for name in names}
    return {
        "model": model,
        "first_answer_s": phases["first_answer"],
        "each_first_answer_s": [x.phases["first_answer"] for x in starts],
        "phase_ends_s": phases,
        "cpu_s": median(sum(x.cpu.values()) for x in starts),
        "process_cpu_s": dict(sorted(cpu.items(), key=lambda x: -x[1])),
    }


def _time_start(model: str) -> _Start:
    phases, began = {}, time.perf_counter()
    dashboard_opened = threading.Event()

    def mark(phase: str) -> None:
        phases[phase] = time.perf_counter() - began

    def follow(log: int) -> None:
        with open(log, errors="replace") as lines:
            for line in lines:
                sys.stderr.write(line)
                if line.startswith("loading "):
                    mark("deploying")
                elif line.startswith("dashboard: "):
                    mark("dashboard")
                    dashboard_opened.set()

    ours, theirs = os.pipe()
    (following := threading.Thread(target=follow, args=[ours], daemon=True)).start()
    try:
        with served({"model": model, "dashboard_port": 0}, theirs) as child:
            mark("ready")
            with Client(child.address) as client:
                client.generate("The capital of France is", max_tokens=1)
            mark("first_answer")
            cpu = _cpu_seconds(child.process)
            if not dashboard_opened.wait(_DASHBOARD_WAIT_S):
                raise SetupError("the dashboard did not start")
    finally:
        os.close(theirs)
        following.join(5)  # a refusal is in the last lines
    return _Start(phases, cpu)


def _cpu_seconds(command: psutil.Process) -> dict[str, float]:
    """A process that has ended counts for its parent. The command's is the one that checks."""
    times = command.cpu_times()
    seconds = defaultdict(float, {"volery serve": times.user + times.system})
    seconds["checks"] = times.children_user + times.children_system
    for process in command.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            used = times.user + times.system + times.children_user + times.children_system
            seconds[_name(process)] += used
    return seconds


def _name(process: psutil.Process) -> str:
    """The title that Ray gave it, or else its script, module or program."""
    line = " ".join(process.cmdline()[:4])
    found = re.search(r"^ray::([\w:-]+)|(\w+)\.py\b|-c from ([\w.]+)", line)
    return found[found.lastindex or 0] if found else process.name()


def as_table(report: Report) -> Table:
    table = Table("from the command until", "seconds", box=None, pad_edge=False)
    for name, seconds in report["phase_ends_s"].items():
        table.add_row(_PHASES[name], f"{seconds:.2f}", style="bold" * (name == "first_answer"))
    table.add_row()
    table.add_row("CPU time until the first answer", f"{report['cpu_s']:.2f}", style="bold")
    for name, seconds in report["process_cpu_s"].items():
        table.add_row(f"  {name}", f"{seconds:.2f}")
    return table
