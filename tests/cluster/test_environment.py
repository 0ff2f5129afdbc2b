"""The commands and the clients behind a proxy, and on machines that are set up in other ways."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from volery.bench.baselines.on_server import Server
from volery.bench.suites.router.callers import GrpcCaller
from volery.client import AsyncClient, Client, Tls, VoleryError
from volery.cluster.launch import held_port

from support.private_ray import free_ports
from support.processes import FREE_PORTS, VOLERY, Served, python, volery
from support.proxy import EXEMPTIONS, VARIABLES, Proxy
from support.servers import ADMIN_KEY, LocalCluster


@pytest.fixture
def proxy(monkeypatch):
    with Proxy() as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        for name in EXEMPTIONS:
            monkeypatch.delenv(name)
        yield proxy


@pytest.fixture(scope="module")
def cluster(tiny):
    with LocalCluster(tiny[1]) as cluster:
        yield cluster


@pytest.mark.parametrize("variable", VARIABLES)
def test_no_proxy_variable_diverts_a_client_from_loopback(cluster, proxy, monkeypatch, variable):
    for other in set(VARIABLES) - {variable}:
        monkeypatch.delenv(other)

    async def ask():
        async with AsyncClient(cluster.address) as client:
            return await client.status(timeout=30)

    with Client(cluster.address) as client:
        assert client.status(timeout=30).model == cluster.run(ask()).model == "tiny"
    assert proxy.requests == []


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "LOCALHOST",
        "0.0.0.0",
        "[::ffff:127.0.0.1]",
        "dns:///localhost",
        "ipv4:127.0.0.1",
    ],
)
def test_however_loopback_is_written(cluster, proxy, host):
    with Client(f"{host}:{cluster.service.grpc_port}") as client:
        assert client.status(timeout=30).model == "tiny"
    assert proxy.requests == []


def test_nor_the_commands_and_the_benchmarks(cluster, proxy):
    for command in (["status"], ["tenants", "list"]):
        result = volery(*command, "--address", cluster.address, env={"VOLERY_ADMIN_KEY": ADMIN_KEY})
        assert (result.returncode, result.stderr) == (0, "")

    async def stream():
        caller = GrpcCaller(cluster.service.grpc_port)
        await asyncio.to_thread(asyncio.run, caller.call("a"))
        return [count async for count in caller.stream("a", 1)]

    assert cluster.run(stream())
    Server("peer", cluster.url)
    assert proxy.requests == []


@pytest.mark.parametrize("tls", [None, Tls()])
@pytest.mark.parametrize("address", ["volery.invalid:1", "localhost.invalid:1"])
def test_a_remote_address_goes_to_the_proxy(proxy, address, tls):
    with Client(address, tls=tls) as client, pytest.raises(VoleryError):
        client.status(timeout=30)
    assert proxy.requests[0].startswith(f"CONNECT {address} ")


@pytest.mark.parametrize(
    ("own", "proxied"),
    [({}, ["a", "b"]), ({"NO_PROXY": "a.invalid"}, ["b"]), ({"no_proxy": "*"}, [])],
)
def test_rays_processes_keep_the_users_exemptions(proxy, own, proxied):
    code = """
from urllib.request import proxy_bypass
from volery.client.proxies import exempt_loopback
exempt_loopback()
print(*(x[0] for x in ("127.0.0.1", "localhost", "a.invalid", "b.invalid") if not proxy_bypass(x)))
"""
    assert python(code, **own).stdout.split() == proxied


def test_a_download_still_goes_to_the_proxy(proxy, fence, tmp_path):
    code = """
import pytest
from volery.client.proxies import exempt_loopback
from volery.common.hub import find_model
exempt_loopback()
pytest.raises(Exception, find_model, "some/model")
"""
    hub = {"HF_ENDPOINT": "https://hub.invalid", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    python(code, **hub, **fence.env)
    assert proxy.requests[0].startswith("CONNECT hub.invalid:443 ")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity")
class TestAnAwkwardMachine:
    """One cluster with a proxy, a long TMPDIR and one core."""

    @pytest.fixture(scope="class")
    @staticmethod
    def machine(tiny, fence, tmp_path_factory):
        temp, cores = tmp_path_factory.mktemp("a long name, café " * 4), os.sched_getaffinity(0)
        with Proxy() as proxy:
            env = proxy.env | fence.env | {"TMPDIR": str(temp)}
            os.sched_setaffinity(0, [max(cores)])
            try:
                served = Served(tiny[1], "--device", "cpu", "--kv-tokens", 256, env=env)
            finally:
                os.sched_setaffinity(0, cores)
            with served:
                yield served, proxy, temp

    def test_it_answers_and_the_proxy_hears_nothing(self, machine):
        served, proxy, _ = machine
        flags = "--address", served.address, "--max-tokens", 3, "--ignore-eos", "--json"
        reply = volery("generate", "a", *flags, env=proxy.env)
        assert len(json.loads(reply.stdout)["token_ids"]) == 3
        assert proxy.requests == []

    def test_ray_keeps_its_files_in_tmpdir_and_has_its_dashboard(self, machine):
        served, _, temp = machine
        assert (temp / "ray/session_latest/logs/raylet.out").exists()
        assert served.dashboard()

    def test_ray_has_one_core_to_give_out(self, machine):
        (raylet,) = [x for x in machine[0].descendants() if x.name() == "raylet"]
        (resources,) = [x for x in raylet.cmdline() if x.startswith("--static_resource_list")]
        assert ",CPU,1," in resources


@pytest.mark.parametrize(
    "fault", [{"RAY_TMPDIR": f"{os.devnull}/x"}, {"RAY_OVERRIDE_RESOURCES": "not JSON"}]
)
def test_a_failure_to_start_ray_is_one_line(tiny, fence, fault):
    result = volery("serve", tiny[1], *FREE_PORTS, "--no-dashboard", env=fence.env | fault)
    *before, last = result.stderr.splitlines()
    assert result.returncode == 1 and before in ([], ["starting Ray"])
    assert last.startswith("volery: cannot start Ray: ")


def as_unknown_user(*command, **env):
    """With an id that has no entry in passwd, as `docker run --user` gives, and so no home."""
    unshare = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs user namespaces")
    personal = "HOME", "USER", "LOGNAME", "XDG_", "VOLERY_"
    kept = {name: value for name, value in os.environ.items() if not name.startswith(personal)}
    arguments = [*unshare, *map(str, command)]
    return subprocess.run(arguments, capture_output=True, text=True, env=kept | env)


def test_with_no_home_a_client_works_and_a_server_says_what_to_set(cluster, tiny, tmp_path):
    assert as_unknown_user(VOLERY, "status", "--address", cluster.address).returncode == 0
    serve = VOLERY, "serve", tiny[1], *FREE_PORTS
    assert as_unknown_user(*serve).stderr == "volery: this user has no home folder; set HOME\n"
    tmp_path.chmod(0o500)
    (line,) = as_unknown_user(*serve, HOME=str(tmp_path)).stderr.splitlines()
    assert line.endswith("Permission denied; set VOLERY_HOME")


def test_a_command_gives_an_unknown_user_the_name_that_torch_asks_for():
    code = """
import getpass
from volery.cluster.cli import main
main(["drain"])
print(getpass.getuser())
"""
    assert as_unknown_user(sys.executable, "-c", code).stdout == "uid_54321\n"


@pytest.mark.parametrize("home", [{}, {"HOME": os.devnull}])
def test_with_nowhere_to_build_the_kernels_the_warning_says_what_to_set(home):
    code = """
import torch
from volery.kernels.select import select_kernels
print(select_kernels(torch.device("cpu"), torch.float32, None).name)
"""
    result = as_unknown_user(sys.executable, "-c", code, **home)
    assert result.stdout == "torch\n"
    assert result.stderr.endswith("; set VOLERY_CACHE\n")


def test_a_held_port_is_kept_for_the_router():
    (port,) = free_ports(1)
    with held_port("127.0.0.1", port):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port), reuse_port=True) as router:
            for _ in range(20):
                with socket.create_connection(("127.0.0.1", port)), router.accept()[0] as call:
                    assert call.getsockname()[1] == port
