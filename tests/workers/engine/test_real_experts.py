"""A real mixture of experts. Its download is 2.5 GB, so these are slow tests."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from volery.common.hub import find_model

from support.engines import assert_idle, greedy, load
from support.oracle import assert_greedy
from support.servers import LocalCluster

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = "Name three primary colours.", "What is the capital of France?", "Count to twenty."

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def granite():
    folder = find_model(GRANITE)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": x}] for x in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer, prompts


def test_tokens_and_logprobs_are_transformers_alone_batched_chunked_and_preempted(granite):
    model, _, prompts = granite
    engine, params = load(GRANITE, kv_tokens=116, max_step_tokens=24), greedy(24, logprobs=0)
    outputs = engine.generate(prompts[:1], params) + engine.generate(prompts, params)
    for prompt, output in zip(prompts[:1] + prompts, outputs, strict=True):
        assert_greedy(model, prompt, output.token_ids, logprobs=output.logprobs)
    assert outputs[0].cached_tokens == 0 < outputs[1].cached_tokens
    assert engine.usage().preemptions > 0
    assert_idle(engine)


def test_it_chats_through_a_router(granite):
    model, tokenizer, prompts = granite
    expected = model.generate(torch.tensor(prompts[1:2]), do_sample=False, max_new_tokens=30)
    with LocalCluster(find_model(GRANITE)) as cluster:
        messages = [{"role": "user", "content": QUESTIONS[1]}]
        reply = cluster.openai().chat.completions.create(
            model="tiny", messages=messages, temperature=0, max_tokens=30
        )
    text = reply.choices[0].message.content
    assert text == tokenizer.decode(expected[0, len(prompts[1]) :], skip_special_tokens=True)
    assert "Paris" in text
