"""A cluster loads one commit of each hub model, whatever the hub does afterwards."""

import os
import shutil
import signal

import pytest
from huggingface_hub import constants

from volery.client import Client
from volery.cluster.preflight import preflight
from volery.cluster.settings import Settings
from volery.common.hub import find_model, weight_files
from volery.protos.api.errors import SetupError

from support.checkpoints import write_json
from support.engines import TOKENS, ids
from support.hub import MockHub
from support.oracle import assert_greedy
from support.pipelines import assert_same, write, yes_probability
from support.processes import Served
from support.servers import eventually


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """This process and those that it starts know no other hub, and have an empty cache."""
    with MockHub() as hub:
        hub.cache = tmp_path / "cache"
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
        for name in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.setattr(constants, name, True)
            monkeypatch.setenv(name, "1")
        yield hub


def pins(**settings):
    return preflight(Settings(ledger=":memory:", **settings), weights=True)[0].pins


def test_a_branch_a_tag_and_a_commit_each_become_a_commit(hub, family):
    first = hub.publish("acme/a", family("llama3")[1], "v1")
    second = hub.publish("acme/a", family("qwen2")[1])
    for revision, commit in ((None, second), ("v1", first), (first, first)):
        assert pins(model="acme/a", revision=revision) == {"acme/a": f"acme/a@{commit}"}
    assert pins(model="acme/a", embedder="acme/a@v1")["acme/a@v1"] == f"acme/a@{first}"
    with pytest.raises(SetupError, match=r"'acme/a@v2'.*the revision"):
        pins(model="acme/a", revision="v2")


def test_what_is_cached_needs_no_hub(hub, tiny):
    commit = hub.publish("acme/a", tiny[1])
    pinned = pins(model="acme/a")
    hub.paths.clear()
    assert pins(model="acme/a") == pinned
    assert (find_model(pinned["acme/a"]).name, hub.paths) == (commit, [])


def test_weights_are_fetched_under_the_names_that_the_index_gives(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny[1], tmp_path / "published")
    (folder / "model.safetensors").rename(folder / "part[1].safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": {"": "part[1].safetensors"}})
    hub.publish("acme/a", folder)
    assert [x.name for x in weight_files(find_model("acme/a"))] == ["part[1].safetensors"]


def test_replicas_that_start_after_main_has_moved_load_what_the_first_did(
    hub, family, fence, tmp_path
):
    hub.publish("acme/chat", family("llama3")[1])
    hub.publish("acme/judge", family("qwen3")[1])
    nodes = {
        "text": {"kind": "template", "text": "{query}", "max_tokens": 9},
        "score": {"kind": "score", "prompt": "text", "labels": ["y", "n"], "model": "acme/judge"},
    }
    pipeline = write(tmp_path, nodes, {"score": "score"}, {"query": "text"})
    (template := tmp_path / "own.jinja").write_text(
        "A\n{{ messages[0].content }}", "utf-8-sig", newline="\r\n"
    )
    flags = "--pipeline", pipeline, "--chat-template", template, "--compile", "off"
    small = "--kv-tokens", 512, "--device", "cpu", "--no-dashboard", "--ledger", ":memory:"
    with Served("acme/chat", *flags, *small, env=fence.env) as served:
        for name in ("acme/chat", "acme/judge"):
            hub.publish(name, family("qwen2")[1])
        shutil.rmtree(hub.cache)  # as on a new pod
        template.unlink()
        with Client(served.address, retry_s=240) as client:
            (worker,) = client.status().workers
            os.kill(worker.pid, signal.SIGKILL)
            served.router().kill()
            eventually(served.router, 240)
            greedy = {"max_tokens": 9, "temperature": 0, "ignore_eos": True}
            reply = client.chat([{"role": "user", "content": "hi"}], **greedy)
            score = client.run("test", query=ids(5))["score"]
    assert reply.worker != worker.id
    assert_greedy(family("llama3")[0], [*b"A\nhi"], reply.token_ids, TOKENS)
    assert_same(score, yes_probability(family("qwen3")[0], [256, *ids(5)]))
    assert fence.attempts() == {"loopback"}
