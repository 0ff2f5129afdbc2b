"""The manifests, against a real API server with KubeRay's CRD."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from volery.cluster.settings import parse_settings

from support.paths import ROOT
from support.pipelines import data_file
from support.servers import eventually
from support.tools import kubernetes, program

OVERLAYS = sorted(x.name for x in (ROOT / "k8s/overlays").iterdir())
DRY_RUN = "apply", "--server-side", "--dry-run=server", "--warnings-as-errors", "-f", "-"


def render(folder):
    command = [program("kubectl"), "kustomize", folder]
    return list(yaml.safe_load_all(subprocess.check_output(command, text=True)))


def only(objects, kind):
    (found,) = [x for x in objects if x["kind"] == kind]
    return found


def templates(objects):
    cluster = only(objects, "RayService")["spec"]["rayClusterConfig"]
    return [x["template"] for x in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def stand_in(kind):
    """The Prometheus operator's kinds are known by name alone."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        | {"versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}]},
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    crd = data_file("kuberay/ray.io_rayservices.yaml")
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as run:
        others = map(stand_in, ("PodMonitor", "PrometheusRule"))
        run("apply", "--server-side", "-f", crd, "-f", "-", objects=others).check_returncode()
        label = "pod-security.kubernetes.io/enforce=restricted"
        run("label", "namespace", "default", label).check_returncode()
        eventually(lambda: not run("get", "rayservices,podmonitors,prometheusrules").returncode, 60)
        yield run


@pytest.fixture(scope="module", params=[*OVERLAYS, "with every component"])
def objects(request, tmp_path_factory):
    if request.param in OVERLAYS:
        return render(ROOT / "k8s/overlays" / request.param)
    folder = tmp_path_factory.mktemp("overlay")
    parts = {"resources": ["overlays/gpu"], "components": (ROOT / "k8s/components").iterdir()}
    paths = {k: [os.path.relpath(ROOT / "k8s" / x, folder) for x in v] for k, v in parts.items()}
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(paths))
    return render(folder)


def test_the_api_server_accepts_it_and_its_pods_under_the_restricted_standard(kubectl, objects):
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{i}"}, "spec": x["spec"]}
        for i, x in enumerate(templates(objects))
    ]
    result = kubectl(*DRY_RUN, objects=objects + pods)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_api_server_would_notice_a_misspelt_field(kubectl):
    service = only(render(ROOT / "k8s/overlays/cpu"), "RayService")
    service["spec"]["rayClusterConfig"]["authOption"] = {}
    assert "authOption" in kubectl(*DRY_RUN, objects=[service]).stderr


def test_its_parts_agree_on_what_no_schema_checks(objects):
    spec = only(objects, "RayService")["spec"]
    application, *joined = yaml.safe_load(spec["serveConfigV2"])["applications"]
    settings, pods = parse_settings(application["args"]).by_model()[0], templates(objects)
    assert all(parse_settings(x["args"]).join == settings.name for x in joined)
    router, workers = spec["rayClusterConfig"]["workerGroupSpecs"]
    assert spec["upgradeStrategy"] == {"type": "NewCluster"}
    assert application["name"] == settings.name  # what `volery drain` looks for
    assert settings.drain_s < spec["rayClusterDeletionDelaySeconds"]
    assert all(settings.drain_s + 10 < x["spec"]["terminationGracePeriodSeconds"] for x in pods)
    assert dict([settings.router_label.split("=")]) == router["labels"]
    assert router["minReplicas"] == router["maxReplicas"] == settings.routers == 2
    budgets = [x["spec"] for x in objects if x["kind"] == "PodDisruptionBudget"]
    assert pods[1]["metadata"]["labels"] in [x["selector"]["matchLabels"] for x in budgets]
    assert workers["minReplicas"] < settings.workers < settings.max_workers < workers["maxReplicas"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    if settings.device == "cuda":
        assert int(limits["nvidia.com/gpu"]) == settings.tensor_parallel
    else:
        assert int(limits["cpu"]) == settings.cpus_per_worker

    ports = {x["name"]: x["containerPort"] for x in pods[1]["spec"]["containers"][0]["ports"]}
    reached = []
    for service in (x["spec"] for x in objects if x["kind"] == "Service"):
        chosen = [x for x in pods if service["selector"].items() <= x["metadata"]["labels"].items()]
        assert chosen == [router["template"]]
        reached += [ports[port["targetPort"]] for port in service["ports"]]
    assert sorted(reached) == sorted([settings.grpc_port, settings.http_port])
    scraped = only(objects, "PodMonitor")["spec"]["podMetricsEndpoints"]
    assert [ports[x["port"]] for x in scraped if "authorization" not in x] == [settings.http_port]


def test_the_image_and_the_heads_check_take_rays_version_from_the_manifest():
    objects = render(ROOT / "k8s/overlays/cpu")
    wanted = only(objects, "RayService")["spec"]["rayClusterConfig"]["rayVersion"]
    script = re.search(r"sed -n '(.*?)'", (ROOT / "k8s/Dockerfile").read_text())[1]
    found = subprocess.check_output(["sed", "-n", script, ROOT / "k8s/base/rayservice.yaml"])
    (check,) = templates(objects)[0]["spec"]["initContainers"]
    assert found.decode().split() == [wanted] == [check["env"][0]["value"]]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match="rebuild it"):
        patch.setenv("WANTED", "1.0.0")
        exec(check["command"][-1])


def test_the_example_secret_has_every_key_that_is_read(kubectl, tmp_path):
    folder = shutil.copytree(ROOT / "k8s/secrets", tmp_path / "secrets")
    shutil.copy(folder / "secrets.env.example", folder / "secrets.env")
    (secret,) = render(folder)
    text = yaml.safe_dump_all(render(ROOT / "k8s/overlays/gpu"))
    assert set(re.findall(r"key: (\w+)\n *name: volery\n", text)) == set(secret["data"])
    assert kubectl(*DRY_RUN, objects=[secret]).returncode == 0


# The labels that the operators' own files give their pods.
KUBERAY_BY_KUSTOMIZE = {"name": "kuberay", "component": "kuberay-operator"}  # manager/manager.yaml
KUBERAY_BY_HELM = dict.fromkeys(["name", "instance", "component"], "kuberay-operator")
PROMETHEUS = {"name": "prometheus", "managed-by": "prometheus-operator"}
ANOTHER_RAY_CLUSTER = {"name": "kuberay", "created-by": "kuberay-operator"}


def is_selected(kubectl, selector, labels):
    """As kubectl decides it."""
    thing = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x", "labels": labels}}
    query = ",".join(f"{key}={value}" for key, value in selector["matchLabels"].items())
    return kubectl(*DRY_RUN, "--selector", query, objects=[thing]).returncode == 0


@pytest.mark.parametrize(
    ("pod", "own_ports"),
    [
        (KUBERAY_BY_KUSTOMIZE, {"dashboard"}),
        (KUBERAY_BY_HELM, {"dashboard"}),
        (PROMETHEUS, {"metrics"}),
        (ANOTHER_RAY_CLUSTER, set()),
    ],
)
def test_each_operator_reaches_its_port_from_another_namespace(kubectl, pod, own_ports):
    labels = {f"app.kubernetes.io/{key}": value for key, value in pod.items()}

    def admits(peer):
        anywhere = peer.get("namespaceSelector") == {}
        return anywhere and is_selected(kubectl, peer["podSelector"], labels)

    rules = only(render(ROOT / "k8s/overlays/cpu"), "NetworkPolicy")["spec"]["ingress"]
    met = [rule for rule in rules if "from" not in rule or any(map(admits, rule["from"]))]
    assert {x["port"] for rule in met for x in rule["ports"]} == {"grpc", "http"} | own_ports


@pytest.mark.parametrize("kind", ["PodMonitor", "PrometheusRule"])
def test_kube_prometheus_stack_selects_it_by_default(kubectl, objects, kind):
    """The chart selects on its release's name, which is `prometheus` in KubeRay's installer."""
    labels = only(objects, kind)["metadata"].get("labels", {})
    assert is_selected(kubectl, {"matchLabels": {"release": "prometheus"}}, labels)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away, as a build does")
def test_the_images_user_owns_the_folders_that_its_environment_names(tmp_path):
    """With no volume there, as in `docker run`. The Dockerfile's commands run under tmp_path."""
    text = (ROOT / "k8s/Dockerfile").read_text()
    for command, folder in re.findall(r"&& ((?:install|mkdir|chown) .*) /(\S+)", text):
        subprocess.run([*command.split(), tmp_path / folder], check=True)
    user = int(re.search(r"^USER (\d+)", text, re.MULTILINE)[1])
    folders = re.findall(r"(?:_HOME|_CACHE|_CACHE_DIR)=/(\S+)", text)
    assert [(tmp_path / x).parent.stat().st_uid for x in folders] == [user] * 3
