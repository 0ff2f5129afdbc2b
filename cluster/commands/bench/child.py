"""`volery serve` as a child, since a process can start a private Ray only once."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from volery.cluster.home import IN_MEMORY
from volery.protos.errors import SetupError


@contextlib.contextmanager
def served(settings: dict[str, Any]) -> Iterator[tuple[str, psutil.Process]]:
    """On free ports, with a ledger of its own. Yields its gRPC address and its process."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        config.write(json.dumps({"grpc_port": 0, "http_port": 0, "ledger": IN_MEMORY} | settings))
        config.flush()
        command = [sys.executable, "-m", "volery.cluster", "serve", "--config", config.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            try:
                assert child.stdout
                if not (ready := re.search(r" at (\S+) \(gRPC\)", child.stdout.readline())):
                    raise SetupError("the cluster did not start")
                yield ready[1], psutil.Process(child.pid)
            finally:
                child.send_signal(signal.SIGINT)
