"""`volery serve` as a child, since a process can start a private Ray only once."""

import argparse
import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil

from volery.bench.flags import within
from volery.common.hub import SMALL_MODEL
from volery.protos.api.errors import SetupError


class Child(NamedTuple):
    address: str  # of gRPC
    http_port: int
    process: psutil.Process
    admin_key: str


@contextlib.contextmanager
def served(settings: dict[str, Any], stderr: int | None = None) -> Iterator[Child]:
    """On free ports, with a ledger and an admin key of its own."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        config.write(json.dumps({"grpc_port": 0, "http_port": 0, "ledger": ":memory:"} | settings))
        config.flush()
        command = [sys.executable, "-m", "volery.cluster", "serve", "--config", config.name]
        env = os.environ | {"VOLERY_ADMIN_KEY": (key := secrets.token_hex(16))}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env
        ) as child:
            try:
                assert child.stdout
                ready = re.search(r" at (\S+) \(gRPC\) and \S+:(\d+)/v1", child.stdout.readline())
                if not ready:
                    raise SetupError("the cluster did not start")
                yield Child(ready[1], int(ready[2]), psutil.Process(child.pid), key)
            finally:
                child.send_signal(signal.SIGINT)


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    parser.add_argument("--workers", type=within(int, 64), default=2, metavar="N")
    parser.add_argument("--json", action="store_true")


def settings_of(args: argparse.Namespace) -> dict[str, Any]:
    return {"model": args.model, "workers": args.workers, "kv_tokens": 8192}


def listener(cluster: psutil.Process, port: int) -> psutil.Process:
    """The process of a cluster that listens on this port."""
    for process in cluster.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(x.laddr.port == port and not x.raddr for x in process.net_connections()):
                return process
    raise LookupError(f"no process of the cluster listens on port {port}")
