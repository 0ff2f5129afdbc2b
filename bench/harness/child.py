"""`volery serve` as a child, since a process can start a private Ray only once."""

import argparse
import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from volery.bench.flags import within
from volery.cluster.commands.demo import MODEL
from volery.cluster.home import IN_MEMORY
from volery.protos.api.errors import SetupError


class Child(NamedTuple):
    address: str  # of gRPC
    http_port: int
    process: psutil.Process


@contextlib.contextmanager
def served(settings: dict[str, Any]) -> Iterator[Child]:
    """On free ports, with a ledger of its own."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        config.write(json.dumps({"grpc_port": 0, "http_port": 0, "ledger": IN_MEMORY} | settings))
        config.flush()
        command = [sys.executable, "-m", "volery.cluster", "serve", "--config", config.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            try:
                assert child.stdout
                ready = re.search(r" at (\S+) \(gRPC\) and \S+:(\d+)/v1", child.stdout.readline())
                if not ready:
                    raise SetupError("the cluster did not start")
                yield Child(ready[1], int(ready[2]), psutil.Process(child.pid))
            finally:
                child.send_signal(signal.SIGINT)


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    parser.add_argument("--workers", type=within(int, 64), default=2, metavar="N")
    parser.add_argument("--json", action="store_true")


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    return {"model": args.model, "workers": args.workers, "kv_tokens": 8192}
