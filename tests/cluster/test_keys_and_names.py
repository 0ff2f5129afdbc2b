"""`--api-key` and several served names, on routers that run."""

import json
from pathlib import Path
from urllib.request import Request, urlopen

import openai
import psutil
import pytest

from volery.client import Client, VoleryError
from volery.cluster.cli import main
from volery.cluster.preflight import preflight
from volery.cluster.settings import Settings
from volery.protos.api.errors import SetupError
from volery.router.accounts.records import key_digest
from volery.router.served_model import ModelPlan

from support.adapters import saved_adapter
from support.pipelines import write
from support.processes import Served
from support.servers import ADMIN_KEY, LocalCluster, eventually

KEYS = "the-first-key", "the-second-key"
SMALL = {"ledger": ":memory:", "device": "cpu"}
NODES = {
    "prompts": {"kind": "template", "text": "{query}", "max_tokens": 16},
    "vectors": {"kind": "embed", "prompt": "prompts"},
}


def pipeline(folder, name):
    return write(folder, NODES, {"vector": "vectors"}, {"query": "text"}, name=name)


@pytest.fixture(scope="module")
def cluster(tiny):
    (checked,) = preflight(Settings(model=str(tiny[1]), task="pooling", **SMALL))
    router = {"api_key_digests": tuple(map(key_digest, KEYS))}
    with LocalCluster(tiny[1], specs=checked.pipelines, router=router, aliases=["small"]) as found:
        yield found


@pytest.fixture
def tenants(cluster, capsys, monkeypatch):
    def run(*words):
        assert main(["tenants", *words, "--json", "--address", cluster.address]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    return run


@pytest.mark.parametrize("key", ["", "wrong", key_digest(KEYS[0])])
def test_both_ports_refuse_any_other_key(cluster, key):
    headers = {"Authorization": f"Bearer {key}"}
    for path in ("/v1/completions", "/tokenize", "/embed"):
        assert cluster.post(path, {"prompt": "a"}, headers)[0] == 401
    with Client(cluster.address, key) as client:
        for call in (client.status, lambda: client.generate("a", max_tokens=1)):
            with pytest.raises(VoleryError, match="API key"):
                call()


@pytest.mark.parametrize("key", KEYS)
def test_each_key_is_served_and_is_no_admin(cluster, key, tmp_path):
    assert cluster.openai(key).completions.create(model="tiny", prompt="a", max_tokens=1).choices
    with Client(cluster.address, key) as client:
        assert client.generate("a", max_tokens=1).choices
        with pytest.raises(VoleryError, match="admin key"):
            client.deploy(pipeline(tmp_path, "mine"))


def test_every_name_is_listed_and_gives_the_same_answers(cluster):
    api = cluster.openai(KEYS[0])
    assert [x.id for x in api.models.list()] == ["tiny", "small", "embedder"]
    assert api.models.retrieve("small").max_model_len == api.models.retrieve("tiny").max_model_len
    texts, vectors = set(), set()
    for name in ("tiny", "small"):
        reply = api.completions.create(model=name, prompt="owl", max_tokens=5, temperature=0)
        assert reply.model == name
        texts.add(reply.choices[0].text)
        vectors.add(tuple(api.embeddings.create(model=name, input="owl").data[0].embedding))
    assert len(texts) == len(vectors) == 1
    with pytest.raises(openai.NotFoundError, match="'tiny', 'small'"):
        api.completions.create(model="large", prompt="a")


def test_beside_tenants_a_key_cannot_outbid_and_an_alias_is_billed_as_its_model(cluster, tenants):
    key = tenants("add", "acme", "--balance", "10")["api_key"]
    with Client(cluster.address, KEYS[0]) as free, Client(cluster.address, key) as paying:
        calls = cluster.as_one_round(
            [
                lambda: free.generate([1], max_tokens=1, bid=9),
                lambda: paying.generate([2], max_tokens=1, bid=1, model="small"),
            ]
        )
    charges = [call.result().charge for call in calls]
    assert [(x.place, x.bid, x.payment) for x in charges] == [(2, 0, 0), (1, 1, 0)]
    usage = eventually(lambda: tenants("statement", "acme")["usage"])
    assert [x["model"] for x in usage] == ["tiny"]


def test_nothing_that_comes_later_takes_a_name(cluster, tmp_path):
    with (
        Client(cluster.address, ADMIN_KEY) as admin,
        pytest.raises(VoleryError, match="model tiny"),
    ):
        admin.deploy(pipeline(tmp_path, "small"))
    body, headers = (
        {"lora_name": "small", "lora_path": "x"},
        {"Authorization": f"Bearer {ADMIN_KEY}"},
    )
    status, reply = cluster.post("/v1/load_lora_adapter", body, headers)
    assert (status, "name of a model" in reply["error"]["message"]) == (400, True)
    taken = cluster.service.models.names_taken_from
    assert taken(ModelPlan(name="small", source="")) == {"small"}
    assert taken(ModelPlan(name="new", aliases=["tiny", "free"], source="")) == {"tiny"}
    assert not taken(ModelPlan(name="tiny", aliases=["small"], source=""))


def test_a_name_of_an_adapter_or_a_pipeline_is_refused_at_start(tiny, tmp_path):
    named = {"model": str(tiny[1]), "served_model_name": ("a", "b"), **SMALL}
    with pytest.raises(SetupError, match="b is the name of a pipeline"):
        preflight(Settings(**named, pipelines=(str(pipeline(tmp_path, "b")),)))
    _, folder = saved_adapter(tiny[0], tmp_path / "adapter")
    with pytest.raises(SetupError, match="b is the name of a model"):
        preflight(Settings(**named, lora=(f"b={folder}",)))


def test_a_key_is_enough_for_a_host_beyond_loopback(tiny):
    wide = {"model": str(tiny[1]), "host": "0.0.0.0", **SMALL}
    with pytest.raises(SetupError, match="--api-key"):
        preflight(Settings(**wide))
    assert preflight(Settings(**wide, api_key_digests=(key_digest("k"),)))


@pytest.mark.slow
def test_vllms_flags_start_a_cluster_that_shows_the_key_nowhere(tiny):
    flags = "--served-model-name", "a", "b", "--api-key", *KEYS, "--max-model-len", "0.1k"
    with Served(tiny[1], *flags, "--trust-remote-code", "--ledger", ":memory:") as served:
        api = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEYS[1])
        assert [(x.id, x.max_model_len) for x in api.models.list()] == [("a", 100), ("b", 100)]
        assert api.completions.create(model="b", prompt="a", max_tokens=1).choices
        with pytest.raises(openai.AuthenticationError):
            api.with_options(api_key="wrong").models.list()

        url, file = served.dashboard()
        headers = {"Authorization": f"Bearer {Path(file).read_text().strip()}"}
        shown = [served.log(), *psutil.Process(served.process.pid).cmdline()]
        for path in ("/api/jobs/", "/api/serve/applications/"):
            with urlopen(Request(url.partition("/#")[0] + path, headers=headers)) as reply:
                shown.append(reply.read().decode())
        assert key_digest(KEYS[0]) in shown[-2]
        assert not any(key in text for key in KEYS for text in shown)
