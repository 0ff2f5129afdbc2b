"""Compiles graphs in child processes: several at once, and with the compiler's memory kept out of
the worker. multiprocessing will not do, as its children import the user's main script again."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from volery.kernels.build import BuildError
from volery.workers.pipelines.runtime.program import Graph

_MOST_CHILDREN = 6  # each takes about 1.5 GB with its C++ compiler


def compile_graphs(
    packages: Mapping[Path, Graph], device: torch.device, done: Callable[[Graph], None]
) -> None:
    """Write each graph's package. Raises BuildError."""
    waiting = list(packages.items())
    count = min(len(waiting), os.cpu_count() or 1, _MOST_CHILDREN)

    def keep_busy(_: int) -> None:
        command = [sys.executable, "-P", "-m", "volery.workers.pipelines.runtime.export"]
        pipe = subprocess.PIPE
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log) as child,
        ):
            assert child.stdin and child.stdout
            while True:
                try:
                    package, graph = waiting.pop()
                except IndexError:
                    return
                child.stdin.write(pickle.dumps((graph, device, package)))
                child.stdin.flush()
                if not child.stdout.readline():
                    waiting.clear()
                    log.seek(0)
                    (report := package.with_suffix(".log")).write_bytes(log.read())
                    raise BuildError(f"{graph.name} did not compile; the cause is in {report}")
                done(graph)

    if count:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(keep_busy, range(count)))
