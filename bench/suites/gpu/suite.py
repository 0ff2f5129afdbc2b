"""Checks and times every GPU path in one short run, with neither Ray nor a network.

Each part runs in its own process under a time limit, since one CUDA fault spoils a whole process.
The report is rewritten after every part.
"""

import argparse
import contextlib
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil

from volery.workers.host import usable_cores

TOTAL_LIMIT_S = 460
_TINY_PATIENCE = 5  # times each limit, as a few CPU cores build and interpret everything then

# The functions of this folder's other modules, the most telling first, and the
# seconds that each may take. Those that time nothing, such as builds, run all at once.
_BUILDS = "service", "search_256", "search_50", "beams", "fp8_all", "fp8"
_UNTIMED = dict.fromkeys(
    [
        "kernels",
        "family_kernels",
        "quantised_kernels",
        "adapter_kernels",
        "accuracy",
        "pipeline_accuracy",
        *(f"build_{name}" for name in _BUILDS),
    ],
    130,
)
_RANKING_AND_BEAMS = "service", "search_256", "search_50", "service_fp8_all", "service_fp8", "beams"
_GENERATION = (
    "throughput",
    "sampled",
    "throughput_8b",
    "hybrid",
    "windowed",
    "graphs",
    "adapters",
    "bans",
    "speculation",
    "tiers",
    "chat",
    "single",
    "feather",
)
PARTS = (
    {"replayed": 90, "machine": 30}
    | _UNTIMED
    | dict.fromkeys(_RANKING_AND_BEAMS, 45)
    | dict.fromkeys(["bert", "modern_bert", "streams", "nearest"], 45)
    | dict.fromkeys(_GENERATION, 90)
    | dict.fromkeys(
        ["attention", "gated_product", "experts", "delta_net", "quantised_products"], 30
    )
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("volery-gpu.json"), metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU, at toy sizes")
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--json", action="store_true", help="also print the report")
    parser.add_argument("--child", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.child:
        return _child(args.child, args.tiny)
    if not args.tiny and not _has_gpu():
        print("volery: torch finds no GPU; --tiny tries the script on the CPU", file=sys.stderr)
        return 1
    wanted = {*(args.only or PARTS)}
    wanted |= {f"build_{name.removeprefix('service_')}" for name in wanted}
    patience = _TINY_PATIENCE if args.tiny else 1
    limits = {name: limit * patience for name, limit in PARTS.items() if name in wanted}
    try:
        report = run_parts(limits, args.tiny, args.output, TOTAL_LIMIT_S * patience)
    except OSError as error:
        print(f"volery: cannot write {args.output}: {error.strerror}", file=sys.stderr)
        return 1
    print(json.dumps(report) if args.json else f"wrote {args.output}")
    return 0 if all(part["ok"] for part in report["parts"].values()) else 1


def run_parts(
    limits: Mapping[str, float], tiny: bool, output: Path, total_s: float = TOTAL_LIMIT_S
) -> dict[str, Any]:
    mode = "tiny: a CPU at toy sizes, which says nothing of a GPU" if tiny else "gpu"
    report: dict[str, Any] = {"mode": mode, "parts": {}}
    output.write_text(json.dumps(report))
    deadline = time.monotonic() + total_s

    def timed(name: str) -> dict[str, Any]:
        if (start := time.monotonic()) >= deadline:
            return {"ok": False, "error": "no time was left; run it with --only", "wall_seconds": 0}
        part = _run_part(name, tiny, min(limits[name], deadline - start))
        return part | {"wall_seconds": time.monotonic() - start}

    for _, group in groupby(limits, lambda name: name in _UNTIMED or name):
        names = list(group)
        with ThreadPoolExecutor(usable_cores()) as threads:
            for name, part in zip(names, threads.map(timed, names), strict=True):
                report["parts"][name] = part
                output.write_text(json.dumps(report, indent=2) + "\n")
                line = f"{name}: {'ok' if part['ok'] else 'FAILED'} {json.dumps(part)}"
                print(line[:600], file=sys.stderr)
    return report


def _run_part(name: str, tiny: bool, limit: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "volery.bench.gpu", "--child", name, *["--tiny"] * tiny]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(tiny))}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True) as child:
        try:
            answer, log = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return {"ok": False, "error": f"stopped after {limit:.0f} s"} | _stop(child)
    if child.returncode:
        return {"ok": False, "error": f"exit status {child.returncode}: {log[-4000:]}"}
    part = {"ok": True} | json.loads(answer.splitlines()[-1])
    return part if part["ok"] else part | {"log": log[-4000:]}


def _stop(child: "subprocess.Popen[str]") -> dict[str, Any]:
    """Ends a late part and its compilers, which would slow the parts that are timed. The result
    tells a slow part from a stuck one."""
    others, running = psutil.Process(child.pid).children(recursive=True), []
    child.terminate()  # it prints its stacks
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)
    child.kill()
    for process in others:
        with contextlib.suppress(psutil.Error):
            running.append(f"{process.name()}: {process.cpu_times().user:.0f} s of CPU")
            process.kill()
    try:
        log = child.communicate(timeout=2)[1]
    except subprocess.TimeoutExpired:  # a process that started meanwhile holds the pipe
        log = ""
    return {"running": running, "log": log[-8000:]}


def _child(name: str, tiny: bool) -> int:
    faulthandler.register(signal.SIGTERM, chain=True)
    logging.basicConfig()
    logging.getLogger("volery").setLevel(logging.INFO)
    from volery.bench.suites.gpu import (
        adapters,
        agents,
        families,
        generation,
        pipelines,
        quantised,
        search,
    )

    for module in (generation, families, search, pipelines, quantised, adapters, agents):
        if part := getattr(module, name, None):
            print(f"\n{json.dumps(part(tiny))}")
            return 0
    raise LookupError(f"the benchmark has no part {name}")


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0  # unlike is_available, it makes no CUDA context
