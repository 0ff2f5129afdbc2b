"""Several models and routers under one `volery serve`, on a real Ray."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import torch
import yaml
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM

from volery.client import Client, VoleryError
from volery.common.hub import find_model

from support.adapters import saved_adapter
from support.encoders import MINI_LM, MS_MARCO
from support.engines import TOKENS, ids
from support.models import REAL_MODEL
from support.oracle import assert_greedy
from support.processes import Served, volery
from support.servers import eventually

GREEDY = {"temperature": 0, "ignore_eos": True}
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PATIENCE_S = 300


def start(folder, fence, **settings):
    usual = {"kv_tokens": 4096, "compile": "off", "dashboard": False, "ledger": ":memory:"}
    (file := folder / "fleet.yaml").write_text(yaml.safe_dump(usual | settings))
    return Served("--config", file, env=fence.env)


def assert_flooding_one_holds_up_no_other(client, flooded, other):
    """The flooded model's worker stands still, so its queue fills and sheds."""
    (worker,) = [psutil.Process(x.pid) for x in client.status().workers if x.model == flooded]
    with ThreadPoolExecutor(60) as threads:
        worker.suspend()
        try:
            calls = [
                threads.submit(client.generate, [i], model=flooded, max_tokens=1) for i in range(60)
            ]
            eventually(lambda: any(x.done() for x in calls))
            reply = client.generate([1], model=other, max_tokens=1)
            assert (reply.charge.round_size, reply.model) == (1, other)
            counts = {x.name: x.open_requests for x in client.status().models}
            assert counts[flooded] > 32
        finally:
            worker.resume()
    assert {str(x.exception())[:18] for x in calls} == {"None", "RESOURCE_EXHAUSTED"}


class TestOneFleet:
    """These share a cluster."""

    @pytest.fixture(scope="class")
    @staticmethod
    def fleet(fence, family, tmp_path_factory):
        folder = tmp_path_factory.mktemp("fleet")
        adapted, _ = saved_adapter(family("qwen2")[0], folder / "tuned")
        asleep = {"workers": 0, "max_workers": 1, "scale_down_s": 1}
        own = {"llama3": {"max_queue": 4}, "qwen2": {"lora": {"tuned": "tuned"}}, "qwen3": asleep}
        models = [{"model": str(family(x)[1]), "served_model_name": x} | own[x] for x in own]
        with start(folder, fence, models=models, routers=2, heartbeat_limit_s=60) as served:
            yield served, Client(served.address), adapted

    def test_each_model_and_adapter_gives_its_own_tokens(self, fleet, family):
        served, client, adapted = fleet
        for name, model in [
            ("", family("llama3")[0]),
            ("qwen2", family("qwen2")[0]),
            ("tuned", adapted),
        ]:
            reply = client.generate(ids(20), model=name, max_tokens=8, **GREEDY)
            assert_greedy(model, ids(20), reply.token_ids, TOKENS)
        listed = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none").models.list()
        assert [x.id for x in listed] == ["llama3", "qwen2", "qwen3", "tuned"]
        with pytest.raises(VoleryError, match="serves 'llama3', 'qwen2', 'qwen3', 'tuned', not"):
            client.generate([1], model="other")
        status = json.loads(volery("status", "--address", served.address, "--json").stdout)
        assert [x["workers"] for x in status["models"]] == [1, 1, 0]
        assert len({x["pid"] for x in status["routers"]}) == 2
        assert "asleep" in volery("status", "--address", served.address).stdout

    def test_a_flood_of_one_model_holds_up_no_other(self, fleet):
        assert_flooding_one_holds_up_no_other(fleet[1], "llama3", "qwen2")

    def test_a_request_waits_for_a_model_to_start_which_later_stops(self, fleet, family):
        client = fleet[1]
        reply = client.generate(ids(9), model="qwen3", max_tokens=8, **GREEDY)
        assert_greedy(family("qwen3")[0], ids(9), reply.token_ids, TOKENS)
        eventually(lambda: client.status().models[2].asleep, PATIENCE_S)

    def test_a_stream_outlives_its_router_which_is_replaced(self, fleet, family):
        served, client, _ = fleet
        before = client.status()
        (router,) = [psutil.Process(x.pid) for x in before.routers if x.id == before.router]
        worker = psutil.Process(before.workers[0].pid)
        stream = client.stream([1], n=8, max_tokens=500, **GREEDY)
        pieces = [next(stream)]
        worker.suspend()
        try:
            router.kill()
            with Client(served.address) as newcomer:
                assert newcomer.generate([1], model="qwen2", max_tokens=1).token_ids
                assert newcomer.status().router in {x.id for x in before.routers} - {before.router}
        finally:
            worker.resume()
        pieces += stream
        for index in range(8):
            tokens = [t for x in pieces if x.index == index for t in x.token_ids]
            assert len(tokens) == 500
            assert_greedy(family("llama3")[0], [1], tokens, TOKENS)
        eventually(lambda: len(client.status().routers) == 2, PATIENCE_S)

    def test_nothing_has_tried_to_reach_beyond_loopback(self, fleet, fence):
        assert fence.attempts() == {"loopback"}


@pytest.mark.slow
def test_two_real_models_an_embedder_and_a_reranker(real, fence, tmp_path):
    larger = AutoModelForCausalLM.from_pretrained(find_model(LARGER_MODEL), dtype=torch.float32)
    embedder, reranker = str(find_model(MINI_LM)), str(find_model(MS_MARCO))  # before the fence
    models = [{"model": REAL_MODEL, "max_queue": 4}, LARGER_MODEL, MINI_LM, MS_MARCO]
    texts, query = ["Ice is cold.", "On sea cliffs."], "Where do puffins nest?"
    with start(tmp_path, fence, models=models, heartbeat_limit_s=60) as served:
        client, prompt = Client(served.address), real[1].encode(query)
        for name, model in ((REAL_MODEL, real[0]), (LARGER_MODEL, larger)):
            reply = client.generate(query, model=name, max_tokens=24, **GREEDY)
            assert_greedy(model, prompt, reply.token_ids)
        http = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
        vectors = [x.embedding for x in http.embeddings.create(model=MINI_LM, input=texts).data]
        expected = SentenceTransformer(embedder).encode(texts)
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        body = {"model": MS_MARCO, "query": query, "documents": texts}
        scores = [
            x["relevance_score"] for x in http.post("/rerank", body=body, cast_to=object)["results"]
        ]
        expected = CrossEncoder(reranker).predict([(query, x) for x in texts])
        np.testing.assert_allclose(scores, sorted(expected, reverse=True), atol=1e-4)
        assert_flooding_one_holds_up_no_other(client, REAL_MODEL, LARGER_MODEL)
