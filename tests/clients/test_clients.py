"""Other people's clients, unchanged, against a live router and worker."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.chats import TAGGED, chat_tokenizer, serve
from support.tools import program

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tokenizer = chat_tokenizer(TAGGED.replace("think>", "muse>"))
    with serve(tmp_path_factory.mktemp("clients"), tokenizer)[0] as cluster:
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
    *_, found = output_of(*command, LITELLM_LOCAL_MODEL_COST_MAP="True", **fence.env)
    assert json.loads(found) == [*[["now", "{}", "length"]] * 2, "ContextWindowExceededError"]
