"""The application builder on a real Ray, deployed as a RayService deploys it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import grpc
import psutil
import pytest
import yaml

from volery.client import Client, VoleryError

from support.engines import TOKENS, greedy, ids, load
from support.models import FAMILIES, random_model, save
from support.oracle import assert_greedy
from support.paths import ROOT
from support.private_ray import PrivateRay, free_ports
from support.processes import VOLERY, Served, volery
from support.servers import ADMIN_KEY, eventually
from support.tools import browser, prometheus

SERVE = str(Path(sys.executable).with_name("serve"))
GREEDY = {"temperature": 0, "ignore_eos": True}
PATIENCE_S = 300
ADDING = """
name: adding
inputs: {a: number, b: number}
nodes: {total: {kind: sum, weights: {a: 1, b: 1}}}
outputs: {total: total}
"""


@pytest.fixture(scope="module")
def ray(fence, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    pod = {"VOLERY_RUN_FOLDER": str(folder), "VOLERY_ADMIN_KEY": ADMIN_KEY}
    pod |= {"VOLERY_LEDGER": str(folder / "ledger.db"), "RAY_metrics_report_interval_ms": "1000"}
    with PrivateRay(fence.env | pod) as ray:
        yield ray


def settings(model, **more):
    ports = dict(zip(("grpc_port", "http_port"), free_ports(2), strict=True))
    small = {"ledger": ":memory:", "kv_tokens": 16384, "cpus_per_worker": 1, "device": "cpu"}
    return {"model": str(model)} | ports | small | more


def connect(args, key=None):
    """Once the readiness probe passes. The client does not retry."""

    def ready():
        with contextlib.suppress(OSError), urlopen(f"http://127.0.0.1:{args['http_port']}/health"):
            return True

    eventually(ready, PATIENCE_S)
    return Client(f"127.0.0.1:{args['grpc_port']}", key, retry_s=0)


@contextlib.contextmanager
def under_load(ask, threads, pause_s=0.0):
    """Yields the answers so far. A request that fails is raised at the end."""
    done, answers = threading.Event(), []

    def keep_asking():
        while not done.wait(pause_s):
            answers.append(ask())

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(keep_asking) for _ in range(threads)]
        try:
            yield answers
        finally:
            done.set()
    assert [each.exception() for each in running] == [None] * threads


def test_the_cpu_overlays_config_answers_grpc_to_those_with_a_key(ray, real, postgres, tmp_path):
    """This Ray has one node, so the second router waits for its own."""
    overlay = yaml.safe_load((ROOT / "k8s/overlays/cpu/kustomization.yaml").read_text())
    config = yaml.safe_load(yaml.safe_load(overlay["patches"][0]["patch"])[0]["value"])
    args = config["applications"][0]["args"]
    args |= dict(zip(("grpc_port", "http_port"), free_ports(2), strict=True), host="127.0.0.1")
    args["kv_tokens"] = 4096  # the memory of 4 of this Ray's CPUs is less than a pod's
    args["ledger"] = postgres.new_database()
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [SERVE, "deploy", tmp_path / "serve.yaml", "--address", ray.dashboard]
    subprocess.run(command, env=ray.env, check=True)

    with connect(args) as stranger, pytest.raises(VoleryError) as refusal:
        stranger.generate("The capital of France is")
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    address = f"127.0.0.1:{args['grpc_port']}"
    added = volery("tenants", "add", "a", "--json", "--address", address, env=ray.env)
    with connect(args, json.loads(added.stdout)["api_key"]) as client:
        assert client.generate("The capital of France is", max_tokens=2, **GREEDY).text == " Paris."


def test_two_ranks_give_the_tokens_of_one_and_a_lost_rank_replaces_the_gang(ray, family, tmp_path):
    awkward = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 101}
    llama = random_model(**FAMILIES["llama3"] | awkward)
    models = {"llama": (llama, save(llama, tmp_path)), "qwen2": family("qwen2")}
    models["qwen3"] = family("qwen3")
    split = {"tensor_parallel": 2, "max_step_tokens": 64, "kv_tokens": 600, "block_size": 4}
    applications = {
        name: settings(folder, **split, overlap=name == "qwen2")
        for name, (_, folder) in models.items()
    }
    ray.deploy(**applications)
    prompts = [ids(140) + ids(1 + 20 * i, i) for i in range(6)]
    for name, (model, folder) in models.items():
        with connect(applications[name]) as client, ThreadPoolExecutor(6) as threads:
            replies = list(
                threads.map(lambda x: client.generate(x, max_tokens=30, **GREEDY), prompts)
            )
        alone = load(folder).generate(prompts, greedy(30))
        assert [x.token_ids for x in replies] == [x.token_ids for x in alone]
        assert_greedy(model, prompts[0], replies[0].token_ids, TOKENS)

    ray.deploy(qwen3=applications["qwen3"])
    (rank,) = eventually(lambda: len(found := ray.titled("ray::Rank")) == 1 and found, PATIENCE_S)
    with connect(applications["qwen3"]) as client:
        leader = psutil.Process(client.status().workers[0].pid)
        stream = client.stream([1], max_tokens=500, **GREEDY)
        pieces = [next(stream)]
        rank.kill()
        pieces += stream
    assert len({x.worker for x in pieces}) == 2
    assert_greedy(models["qwen3"][0], [1], [t for x in pieces for t in x.token_ids], TOKENS)
    assert not leader.is_running() or leader.status() == psutil.STATUS_ZOMBIE


class TestUnderALoadStep:
    """These share a cluster. The load lasts until the last of them."""

    @pytest.fixture(scope="class")
    @staticmethod
    def loaded(ray, tiny, tmp_path_factory):
        (file := tmp_path_factory.mktemp("adding") / "adding.yaml").write_text(ADDING)
        scaling = {"max_workers": 2, "target_requests": 8, "scale_up_s": 0, "scale_down_s": 2}
        args = settings(tiny[1], served_model_name="tiny", pipelines=str(file), **scaling)
        ray.deploy(volery=args)
        with connect(args) as client, contextlib.ExitStack() as step:
            assert len(client.status().workers) == 1

            def ask():
                assert client.run("adding", a=1, b=2)["total"] == 3
                options = {"n": 16, "max_tokens": 200, "request_id": "forged\nline"}
                return client.generate(ids(40), **options, **GREEDY)

            yield client, step, step.enter_context(under_load(ask, threads=2))

    def test_a_second_worker_starts_and_gets_work(self, loaded):
        eventually(lambda: len({x.worker for x in loaded[2]}) == 2, PATIENCE_S)

    def test_every_query_of_the_dashboard_and_the_alerts_has_its_metrics(
        self, ray, loaded, tmp_path
    ):
        _, rules = yaml.safe_load_all((ROOT / "k8s/base/monitoring.yaml").read_text())
        alerts = [rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]]
        panels = json.loads((ROOT / "cluster/grafana/volery.json").read_text())["panels"]
        drawn = [target["expr"] for panel in panels for target in panel["targets"]]
        with prometheus(tmp_path, ray.metrics, ray.token, rules["spec"]) as api:

            def values(query):
                query = query.replace("$model", "tiny").replace("$__rate_interval", "1m")
                found = [x["value"][1] for x in api("query", query=query)["result"]]
                return [float(x) for x in found if x != "NaN"]

            deadline = time.monotonic() + 60
            while (drawn := [x for x in drawn if not values(x)]) and time.monotonic() < deadline:
                time.sleep(1)
            assert drawn == []
            for name in re.findall(r"ray_\w+", " ".join(alerts)):
                assert values(name), name
            assert [x["health"] for x in api("rules")["groups"][0]["rules"]] == ["ok"] * len(alerts)
            assert values('ray_volery_workers{model_name="tiny"}') == [2]

    def test_the_dashboard_shows_all_healthy(self, ray, loaded, tmp_path):
        with browser(tmp_path) as page:
            page.implicitly_wait(60)
            page.get(f"{ray.dashboard}/#/serve")
            page.find_element("css selector", "[role=dialog] input").send_keys(ray.token, "\n")

            def healthy():
                # In one call: the page reloads after the token, and its elements go stale.
                shown = page.execute_script("return document.body?.innerText ?? ''")
                text = " ".join(shown.split())
                return re.search(r"router HEALTHY - 1", text) and "worker HEALTHY - 2" in text

            eventually(healthy, 60)
            page.save_screenshot(os.environ.get("VOLERY_SCREENSHOT", str(tmp_path / "page.png")))

    def test_the_routers_log_in_the_dashboard_has_a_line_for_each_request(self, ray, loaded):
        (router,) = ray.applications()["volery"]["deployments"]["router"]["replicas"]
        where = f"node_id={router['node_id']}&filename={router['log_file_path'].lstrip('/')}"
        lines = ray.api(f"/api/v0/logs/file?{where}").splitlines()
        entries = [json.loads(x.partition(" -- ")[2]) for x in lines if "forged" in x]
        seen = {(x["request_id"], x["outcome"], x["output_tokens"]) for x in entries}
        assert seen == {("forged\nline", "ok", 16 * 200)}

    def test_it_shrinks_under_a_lighter_load_and_no_request_has_failed(self, loaded, tiny):
        client, step, answers = loaded
        step.close()
        with under_load(lambda: client.generate(ids(40), max_tokens=200, **GREEDY), 2) as light:
            eventually(lambda: len(client.status().workers) == 1, PATIENCE_S)
        for tokens in {tuple(x.token_ids) for reply in answers + light for x in reply.choices}:
            assert len(tokens) == 200
            assert_greedy(tiny[0], ids(40), tokens, TOKENS)


def test_the_old_version_serves_until_a_new_one_can_answer(ray, family, tmp_path):
    broken = shutil.copytree(family("qwen3")[1], tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 999)
    old = settings(family("llama3")[1], served_model_name="llama3", surge_percent=100)
    ray.deploy(volery=old)
    connect(old).close()
    new = old | {"model": str(family("qwen2")[1]), "served_model_name": "qwen2"}
    with (
        Client(f"127.0.0.1:{old['grpc_port']}") as client,
        under_load(lambda: client.generate(ids(9), max_tokens=9, **GREEDY), 1, 0.2) as answers,
    ):
        ray.deploy(volery=old | {"model": str(broken), "served_model_name": "broken"})
        eventually(lambda: "damaged" in json.dumps(ray.applications()), PATIENCE_S)
        ray.deploy(volery=new)
        eventually(lambda: answers[-1].model == "qwen2", PATIENCE_S)
    assert {x.model for x in answers} == {"llama3", "qwen2"}
    for name, tokens in {(x.model, tuple(x.token_ids)) for x in answers}:
        assert_greedy(family(name)[0], ids(9), tokens, TOKENS)


def test_draining_a_node_closes_its_ports_and_lets_a_stream_finish(ray, tiny):
    args = settings(tiny[1], heartbeat_limit_s=PATIENCE_S, drain_s=PATIENCE_S)
    ray.deploy(drained=args)

    def closed():
        newcomer = Client(f"127.0.0.1:{args['grpc_port']}", retry_s=0)
        with newcomer, contextlib.suppress(VoleryError):
            return not newcomer.status()
        return True

    def worker_probe():
        spec = yaml.safe_load((ROOT / "k8s/base/rayservice.yaml").read_text())["spec"]
        (pod,) = spec["rayClusterConfig"]["workerGroupSpecs"][1]["template"]["spec"]["containers"]
        return not subprocess.run(pod["readinessProbe"]["exec"]["command"], env=ray.env).returncode

    with connect(args) as client:
        assert worker_probe()
        worker = psutil.Process(client.status().workers[0].pid)
        stream = client.stream([1], n=32, max_tokens=400, ignore_eos=True)
        pieces = [next(stream)]
        worker.suspend()
        with subprocess.Popen([VOLERY, "drain"], env=ray.env) as draining:
            try:
                eventually(closed, PATIENCE_S)
                assert draining.poll() is None
            finally:
                worker.resume()
            assert sum(len(x.token_ids) for x in (*pieces, *stream)) == 32 * 400
    assert draining.returncode == 0
    assert not list(Path(ray.env["VOLERY_RUN_FOLDER"]).glob(f"worker-{worker.pid}"))


def test_two_models_joined_by_volery_serve_keep_apart_and_leave_ray_running(ray, family):
    flags = "--ray-address", ray.address, "--cpus-per-worker", 1, "--kv-tokens", 1024
    flags += "--ledger", ":memory:", "--name"  # the pod's ledger may have tenants, who need keys
    with (
        Served(family("llama3")[1], *flags, "one", env=ray.env) as one,
        Served(family("qwen2")[1], *flags, "two", env=ray.env) as two,
    ):
        workers = []
        for served, name in ((one, "llama3"), (two, "qwen2")):
            with Client(served.address) as client:
                reply = client.generate(ids(40), max_tokens=3, temperature=0, ignore_eos=True)
                (worker,) = client.status().workers
            assert (reply.worker, reply.cached_tokens) == (worker.id, 0)
            assert_greedy(family(name)[0], ids(40), reply.token_ids, allowed=300)
            workers.append(psutil.Process(worker.pid))
        assert ray.process.pid in [parent.pid for parent in workers[0].parents()]
        assert one.press_ctrl_c() == 0
        eventually(lambda: not workers[0].is_running())
        with Client(two.address) as client:
            assert client.generate(ids(40), max_tokens=1).cached_tokens == 32
            stream = client.stream([1], n=32, max_tokens=400, ignore_eos=True)
            pieces = [next(stream)]
            two.process.terminate()
            assert sum(len(x.token_ids) for x in (*pieces, *stream)) == 32 * 400
        assert two.process.wait(60) == 0
    assert not {"one", "two"} & ray.applications().keys()


@pytest.mark.slow
def test_volery_serve_joins_a_model_to_a_running_cluster(ray, family):
    flags = "--ray-address", ray.address, "--cpus-per-worker", 1, "--kv-tokens", 1024, "--name"
    own = "guest", "--join", "host", "--served-model-name", "b"
    with (
        Served(family("llama3")[1], *flags, "host", "--ledger", ":memory:", env=ray.env) as host,
        Served(family("qwen2")[1], *flags, *own, env=ray.env) as guest,
    ):
        assert guest.address == host.address
        reply = Client(host.address).generate(ids(9), model="b", max_tokens=6, **GREEDY)
        assert_greedy(family("qwen2")[0], ids(9), reply.token_ids, TOKENS)
        assert guest.press_ctrl_c() == 0
        eventually(lambda: len(Client(host.address).status().models) == 1)


def test_a_joined_model_comes_changes_and_goes_and_nothing_else_restarts(ray, family):
    def pids():
        status = client.status()
        return [x.pid for x in (*status.routers, *status.workers) if getattr(x, "model", "") != "b"]

    def serves(name):
        reply = client.generate(ids(9), model="b", max_tokens=6, **GREEDY)
        return reply.token_ids == load(family(name)[1]).generate([ids(9)], greedy(6))[0].token_ids

    host = settings(family("llama3")[1])
    joined = settings(family("qwen2")[1], served_model_name="b", join="host", surge_percent=100)
    ray.deploy(host=host, guest=joined)
    with connect(host) as client:
        before = pids()
        eventually(lambda: len(client.status().models) == 2, PATIENCE_S)
        assert serves("qwen2")
        ray.deploy(host=host, guest=joined | {"model": str(family("qwen3")[1])})
        client = Client(f"127.0.0.1:{host['grpc_port']}")
        eventually(lambda: time.sleep(1) or serves("qwen3"), PATIENCE_S)
        ray.deploy(host=host)
        eventually(lambda: len(client.status().models) == 1, PATIENCE_S)
        assert pids() == before


def test_nothing_has_tried_to_reach_beyond_loopback(ray, fence):
    assert fence.attempts() == {"loopback"}


@pytest.mark.slow
def test_serve_run_takes_the_settings_and_refuses_the_port_of_serves_proxy(tiny, fence):
    def serve_run(args):
        command = [SERVE, "run", "volery.cluster.app:build", "--non-blocking"]
        command += ["--address", ray.address, *(f"{name}={x}" for name, x in args.items())]
        return subprocess.run(command, env=ray.env, capture_output=True, text=True)

    with PrivateRay(fence.env) as ray:
        assert "Serve's proxy has port 8000" in serve_run(settings(tiny[1], http_port=8000)).stderr
        serve_run(args := settings(tiny[1])).check_returncode()
        with connect(args) as client:
            assert_greedy(
                tiny[0], [1], client.generate([1], max_tokens=5, **GREEDY).token_ids, TOKENS
            )
