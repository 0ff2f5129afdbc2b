"""Real Kubernetes, Prometheus and Chromium, on loopback. A test skips if its program is absent."""

import contextlib
import json
import os
import shutil
import subprocess
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import trustme
import yaml

from support.paths import ROOT
from support.private_ray import free_ports
from support.servers import eventually


def program(name):
    search = os.pathsep.join([os.environ["PATH"], str(ROOT / "build/tools/bin")])
    return shutil.which(name, path=search) or pytest.skip(f"needs {name}; .ci/run installs it")


@contextlib.contextmanager
def daemon(folder, name, *flags):
    with (
        (folder / f"{name}.log").open("w") as log,
        subprocess.Popen([program(name), *flags], stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def kubernetes(folder):
    """Yields a way to run kubectl against an API server. There is no node and no operator."""
    clients, peers, port = free_ports(3)
    trustme.CA().private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text("secret,admin,admin,system:masters\n")
    store, peer = (f"http://127.0.0.1:{x}" for x in (clients, peers))
    etcd = (
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        *(f"--initial-cluster=default={peer}", "--unsafe-no-fsync"),
    )
    server = (
        *(f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=."),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *("--token-auth-file=tokens.csv", "--service-account-issuer=https://127.0.0.1"),
        *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
        "--disable-admission-plugins=ServiceAccount",
    )
    access = (
        *(f"--server=https://127.0.0.1:{port}", "--token=secret", "--insecure-skip-tls-verify"),
        *(f"--kubeconfig={os.devnull}", f"--cache-dir={folder}"),
    )

    def kubectl(*args, objects=()):
        command, text = [program("kubectl"), *access, *map(str, args)], yaml.safe_dump_all(objects)
        return subprocess.run(command, input=text, capture_output=True, text=True)

    with daemon(folder, "etcd", *etcd), daemon(folder, "kube-apiserver", *server):
        eventually(lambda: not kubectl("get", "namespace", "default").returncode, 120)
        yield kubectl


@contextlib.contextmanager
def prometheus(folder, metrics_url, token, rules):
    """Yields a way to call its API, which raises if a query does not parse."""
    job = {
        "job_name": "ray",
        "authorization": {"credentials": token},
        "static_configs": [{"targets": [metrics_url.split("/")[2]]}],
    }
    periods = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": periods, "scrape_configs": [job], "rule_files": ["rules.yml"]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "rules.yml").write_text(yaml.safe_dump(rules))
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def api(path, **query):
        with urlopen(f"http://{address}/api/v1/{path}?{urlencode(query)}") as reply:
            return json.load(reply)["data"]

    def ready():
        with contextlib.suppress(OSError):
            return api("query", query="up == 1")["result"]

    with daemon(folder, "prometheus", f"--web.listen-address={address}"):
        eventually(ready, 120)
        yield api


def browser(folder):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync window-size=1400,900"
    )
    for flag in [*flags.split(), f"user-data-dir={folder}", *["no-sandbox"] * (not os.geteuid())]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
