"""A Ray on loopback with its dashboard, in a process that lives until its input ends."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

from support.paths import TESTS

_PORTS = itertools.count(21_000 + os.getpid() % 100 * 100)  # below those that port 0 is given


def free_ports(count):
    ports = []
    while len(ports) < count:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as x:
            ports.append(x.getsockname()[1])
    return ports


class PrivateRay:
    """It claims 32 CPUs, and has the label of the router's pod."""

    def __init__(self, env):
        # What the dashboard deploys gets the private home of Ray's daemons, which has no caches.
        caches = {"XDG_CACHE_HOME": str(Path.home() / ".cache")}
        env = caches | os.environ | env | {"PYTHONPATH": str(TESTS)}
        command, pipe = [sys.executable, "-m", "support.private_ray"], subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)
        self.address, self.dashboard, self.metrics, own = json.loads(self.process.stdout.readline())
        self.env, self.token = env | own, own["RAY_AUTH_TOKEN"]

    def api(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data, method = (json.dumps(body).encode(), "PUT") if body else (None, "GET")
        with urlopen(Request(self.dashboard + path, data, headers, method=method)) as reply:
            return reply.read().decode()

    def deploy(self, **applications):
        """As a RayService does. Applications that are not named are deleted."""
        listed = [
            {"name": name, "import_path": "volery.cluster.app:build", "route_prefix": f"/{name}"}
            | {"args": args}
            for name, args in applications.items()
        ]
        self.api("/api/serve/applications/", {"proxy_location": "Disabled", "applications": listed})

    def applications(self):
        return json.loads(self.api("/api/serve/applications/"))["applications"]

    def titled(self, title):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * " ".join(process.cmdline()).startswith(title)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate("", timeout=120)


def main():
    from volery.cluster.ray_runtime import ray_runtime

    answers, sys.stdout = sys.stdout, sys.stderr
    node = {"num_cpus": 32, "labels": {"volery-role": "router"}}
    with ray_runtime(None, (0, 0), **node) as start_dashboard:
        import ray

        own = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        address = ray.get_runtime_context().gcs_address
        print(json.dumps([address, *start_dashboard()[:2], own]), file=answers, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
