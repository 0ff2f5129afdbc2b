"""The `volery` command, as a user runs it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from volery.bench.harness.child import listener

from support.servers import eventually

VOLERY = str(Path(sys.executable).with_name("volery"))
FREE_PORTS = "--grpc-port", "0", "--http-port", "0"


def volery(*args, stdin="", env=None):
    command = [VOLERY, *map(str, args)]
    environment = os.environ | (env or {})
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment)


def python(code, **env):
    command = [sys.executable, "-c", code]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | paths | env)
    assert result.returncode == 0, result.stderr
    return result


class Served:
    """`volery serve`, in a process group of its own, as a terminal would start it."""

    def __init__(self, *args, env=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [VOLERY, "serve", *map(str, args), *FREE_PORTS],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def __enter__(self):
        try:
            self.ready = self.process.stdout.readline()
            assert self.ready.startswith("ready"), self.log()
        except BaseException:
            self.__exit__()
            raise
        self.address = re.search(r"127\.0\.0\.1:\d+", self.ready)[0]
        self.url = re.search(r"http://[\d.:]+", self.ready)[0]
        return self

    def log(self):
        """A seek would move the place at which the cluster writes."""
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode()

    def dashboard(self):
        """Its URL and its token's file. It starts after the cluster is ready."""
        opened = r"dashboard: open (\S+), and paste the token from (.+)"
        return eventually(lambda: re.search(opened, self.log()), seconds=120).groups()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def router(self):
        with contextlib.suppress(LookupError):
            return listener(psutil.Process(self.process.pid), int(self.address.rpartition(":")[2]))
        return None

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
            self.process.kill()
        self.process.stdout.close()


class Fence:
    """Processes that get `env` can reach only loopback, and their attempts are noted."""

    def __init__(self, folder):
        self._log, self.env = folder / "attempts", {}
        if sys.platform == "linux":
            self._log.touch()
            source, library = Path(__file__).with_name("fence.cpp"), folder / "fence.so"
            flags = "-std=c++20", "-shared", "-fPIC", "-o", library, source, "-ldl"
            subprocess.run(["c++", *flags], check=True)
            self.env = {"LD_PRELOAD": str(library), "FENCE_LOG": str(self._log)}

    def attempts(self):
        if not self.env:
            pytest.skip("the fence needs Linux")
        return set(self._log.read_text().split())
