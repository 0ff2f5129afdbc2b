"""LoRA adapters through a router: vLLM's routes, the ledger, placement and failover."""

import shutil

import httpx
import openai
import pytest

from volery.client import Client, VoleryError

from support.adapters import saved_adapter
from support.checkpoints import edit_json
from support.engines import TOKENS, ids, load
from support.oracle import assert_greedy
from support.servers import ADMIN_KEY, LocalCluster

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}


@pytest.fixture(scope="module")
def two(tiny, tmp_path_factory):
    return [saved_adapter(tiny[0], tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]


def ask(url, action, key=ADMIN_KEY, **body):
    body = {name: x if isinstance(x, bool) else str(x) for name, x in body.items()}
    headers = {"Authorization": f"Bearer {key}"}
    reply = httpx.post(
        f"{url}/v1/{action}_lora_adapter", json=body, headers=headers, trust_env=False
    )
    return reply.status_code, reply.text


def assert_serves(address, name, model):
    with Client(address) as client:
        reply = client.generate(ids(13), model=name, **GREEDY)
    assert reply.model == name
    assert_greedy(model, ids(13), reply.token_ids, TOKENS)
    return reply


def test_one_is_loaded_kept_replaced_and_unloaded_at_every_router(tiny, two, location):
    (first, source), (second, other) = two
    with LocalCluster(tiny[1], ledger=location) as cluster:
        elsewhere = f"127.0.0.1:{cluster.add_router().grpc_port}"
        assert ask(cluster.url, "load", lora_name="org/sql", lora_path=source)[0] == 200
        assert_serves(elsewhere, "org/sql", first)
        assert assert_serves(elsewhere, "tiny", tiny[0]).cached_tokens == 0
    with LocalCluster(tiny[1], ledger=location) as cluster:
        assert_serves(cluster.address, "org/sql", first)
        http = cluster.openai()
        assert http.models.retrieve("org/sql").parent == "tiny"
        assert Client(cluster.address).status().models[0].adapters == ["org/sql"]
        asked = {"model": "org/sql", "prompt": ids(13), "max_tokens": 6, "temperature": 0}
        reply = http.completions.create(**asked, extra_body={"return_token_ids": True})
        assert_greedy(first, ids(13), reply.choices[0].token_ids, TOKENS)

        assert "load_inplace" in ask(cluster.url, "load", lora_name="org/sql", lora_path=other)[1]
        ask(cluster.url, "load", lora_name="org/sql", lora_path=other, load_inplace=True)
        assert assert_serves(cluster.address, "org/sql", second).cached_tokens == 0
        assert ask(cluster.url, "unload", lora_name="org/sql")[0] == 200
        with pytest.raises(openai.NotFoundError):
            http.completions.create(**asked)


def test_a_refusal_names_its_cause_and_changes_nothing(tiny, two, tmp_path):
    source, own = two[0][1], {"own": load(tiny[1]).load_adapter(two[1][1])}
    good = {"lora_name": "new", "lora_path": source}
    with LocalCluster(tiny[1], adapters=own) as cluster:
        for action, body, status, cause in [
            ("load", good | {"key": "other"}, 401, "admin key"),
            ("unload", {"key": "other", "lora_name": "own"}, 401, "admin key"),
            ("load", good | {"lora_name": "tiny"}, 400, "name of a model"),
            ("load", good | {"lora_name": "a\nb"}, 400, "lora_name: must be"),
            ("load", good | {"lora_path": tmp_path}, 400, "has no adapter_config.json"),
            ("load", good | {"lora_path": "/no\0where"}, 400, "is not a folder"),
            ("load", good | {"model": "other"}, 404, "this cluster serves"),
            ("load", {"lora_name": "new"}, 400, "lora_path"),
            ("unload", {"lora_name": "new"}, 404, "no adapter is called"),
            ("unload", {"lora_name": "own"}, 400, "is in the settings"),
        ]:
            found, text = ask(cluster.url, action, **body)
            assert (found, cause in text) == (status, True), text
        assert [x.id for x in cluster.openai().models.list()] == ["tiny", "own"]
        assert_serves(cluster.address, "own", two[1][0])


def test_requests_keep_to_the_worker_that_has_theirs_and_move_when_it_dies(tiny, two):
    own = {name: load(tiny[1]).load_adapter(x[1]) for name, x in zip("ab", two, strict=True)}
    with LocalCluster(tiny[1], workers=2, adapters=own) as cluster:
        client = Client(cluster.address)
        replies = [client.generate(ids(9, i), model="aab"[i % 3], **GREEDY) for i in range(12)]
        homes = {x.model: x.worker for x in replies}
        assert {(x.model, x.worker) for x in replies} == {*homes.items()}
        assert homes["a"] != homes["b"]

        stream = client.stream([1], model="a", **GREEDY | {"max_tokens": 400})
        pieces = [next(stream)]
        cluster.kill(int(homes["a"][1]))
        pieces += stream
        assert pieces[-1].worker == homes["b"]
        assert_greedy(two[0][0], [1], [t for x in pieces for t in x.token_ids], TOKENS)


def test_files_that_have_changed_fail_that_adapters_requests_alone(tiny, two, tmp_path):
    folder = shutil.copytree(two[0][1], tmp_path / "adapter")
    own = {"own": load(tiny[1]).load_adapter(folder)}
    edit_json(folder / "adapter_config.json", lora_alpha=1)
    with LocalCluster(tiny[1], adapters=own) as cluster:
        with pytest.raises(VoleryError, match=r"INTERNAL: .* have changed; load the adapter again"):
            Client(cluster.address).generate([1], model="own")
        assert_serves(cluster.address, "tiny", tiny[0])
