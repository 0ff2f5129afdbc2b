"""Other people's clients, unchanged, against a live router and worker."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from volery.cluster.pipelines import with_pipelines
from volery.cluster.settings import Settings

from support.chats import TAGGED, Ventriloquist, call, chat_tokenizer, serve
from support.checkpoints import write_modules
from support.encoders import saved_encoder
from support.pipelines import assert_same
from support.tools import program

HERE = Path(__file__).parent

TOKENIZER = chat_tokenizer(TAGGED.replace("think>", "muse>"))
QUIET = {  # no client reports to its makers, or fetches from them
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    saved_encoder(folder / "embedder", "bert")
    write_modules(folder / "embedder", Pooling={"pooling_mode": "mean"})
    saved_encoder(folder / "reranker", "bert", AutoModelForSequenceClassification, num_labels=1)
    settings = Settings(model=str(folder / "embedder"), reranker=str(folder / "reranker"))
    with serve(folder / "chat", TOKENIZER, specs=with_pipelines(settings)[1])[0] as cluster:
        yield cluster


def output_of(*command, **env):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_jdks_client(cluster):
    body = {"messages": [{"role": "user", "content": "hi"}], "guided_choice": ["owl"]}
    bodies = json.dumps(body), json.dumps(body | {"stream": True})
    url = f"{cluster.url}/v1/chat/completions"
    program("javac")  # a JRE alone cannot run a source file
    whole, streamed = output_of(program("java"), HERE / "Ask.java", url, *bodies)
    assert json.loads(whole.removeprefix("200 "))["choices"][0]["message"]["content"] == "owl"
    assert (streamed[:10], streamed.split()[-1]) == ("200 data: ", "[DONE]")


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellms_tool_loop_and_its_fallback_on_an_overflow(cluster, fence, provider):
    command = sys.executable, HERE / "litellm_loop.py", f"{cluster.url}/v1", f"{provider}/tiny"
    *_, found = output_of(*command, **QUIET, **fence.env)
    assert json.loads(found) == [*[["now", "{}", "length"]] * 2, "ContextWindowExceededError"]


def test_the_openai_agents_sdk_runs_a_tool(cluster, fence, monkeypatch):
    Ventriloquist(TOKENIZER, monkeypatch).say_in_turn([call("add", '{"a": 1, "b": 2}'), "Three."])
    server = {"OPENAI_BASE_URL": f"{cluster.url}/v1", "OPENAI_API_KEY": "none"}
    env = server | {"OPENAI_DEFAULT_MODEL": "tiny"} | QUIET | fence.env
    answers, sums, prompts = json.loads(
        output_of(sys.executable, HERE / "agents_loop.py", **env)[-1]
    )
    assert (answers, sums) == (["Three."] * 3, [3] * 3)
    assert prompts[0] == prompts[1] < prompts[2]
    assert fence.attempts() == {"loopback"}


@pytest.mark.parametrize("script", ["langchain_search.py", "litellm_search.py"])
def test_a_framework_chats_embeds_and_reranks(cluster, fence, monkeypatch, script):
    Ventriloquist(TOKENIZER, monkeypatch).say("Owls né.")
    query, *texts = "who hoots", "a wren sings", "owl", "hen"
    command = sys.executable, HERE / script, cluster.url, query, *texts
    replies, vectors, ranked = json.loads(output_of(*command, **QUIET, **fence.env)[-1])
    assert replies == ["Owls né."] * 4
    _, expected = cluster.post("/v1/embeddings", {"input": texts})
    assert_same(vectors, [x["embedding"] for x in expected["data"]])
    _, expected = cluster.post("/v1/rerank", {"query": query, "documents": texts})
    assert_same(ranked, [[x["index"], x["relevance_score"]] for x in expected["results"]])
    assert fence.attempts() == {"loopback"}
