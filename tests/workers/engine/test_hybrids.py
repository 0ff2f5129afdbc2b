"""What windows and recurrent layers cost, and that every family runs on two ranks."""

import json

import pytest
from tokenizers import AddedToken

from volery.protos.api.outputs import Logprob
from volery.workers import Request

from support.engines import TOKENS, drain, greedy, ids, load
from support.models import FAMILIES, HYBRIDS, byte_tokenizer, random_model, save
from support.oracle import assert_greedy
from support.pipelines import data_file
from support.processes import python


def test_every_family_on_two_ranks(family):
    prompts = [ids(21) + ids(9, 1), ids(21) + ids(3, 2), ids(2, 3)]
    folders = [str(family(name)[1]) for name in FAMILIES]
    result = python(f"from support.two_ranks import lead_each; lead_each({folders}, {prompts})")
    for name, outputs in zip(FAMILIES, json.loads(result.stdout.splitlines()[-1]), strict=True):
        assert [cached for *_, cached in outputs] == [0, 20, 0, 28, 20, 0], name
        for prompt, (tokens, logprobs, _) in zip(prompts * 2, outputs, strict=True):
            assert_greedy(family(name)[0], prompt, tokens, TOKENS, map(Logprob._make, logprobs))


@pytest.mark.parametrize("thinking", [True, False])
def test_a_conversation_costs_a_hybrid_what_it_costs_a_dense_model(tmp_path, thinking):
    """The template drops the end of each turn's prompt, so no prompt starts with the one before."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = data_file("chat_templates/qwen3_5_think.jinja").read_text()
    tokenizer.add_tokens([AddedToken(x, special=True) for x in ("<|im_start|>", "<|im_end|>")])
    tokenizer.add_tokens(["<think>", "</think>"])

    def computed(name):
        save(
            random_model(**FAMILIES[name], max_position_embeddings=4096), folder := tmp_path / name
        )
        tokenizer.save_pretrained(folder)
        engine, messages, total = load(folder, block_size=16, kv_tokens=4096), [], 0
        for turn in range(10):
            messages.append({"role": "user", "content": "Tell me more. " * (1 + turn % 4)})
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=thinking
            )["input_ids"]
            total += len(prompt) - engine.generate([prompt], greedy(20))[0].cached_tokens
            messages.append({"role": "assistant", "content": f"Here is part {turn} of it."})
        return total

    assert computed("qwen3_5") == computed("qwen3")


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_32_requests_compute_a_cold_prefix_once(family, name):
    model, folder = family(name)
    prompts = [[*ids(200), i, *ids(10, i)] for i in range(32)]
    outputs = load(folder, kv_tokens=8192, max_step_tokens=128).generate(prompts, greedy(3))
    assert sorted(x.cached_tokens for x in outputs) == [0] + [200] * 31
    assert_greedy(model, prompts[-1], outputs[-1].token_ids, TOKENS)


@pytest.mark.parametrize("name", ["mistral_window", "gemma3"])
def test_at_eight_times_its_window_a_model_holds_under_half_of_its_kv(tmp_path, name):
    model = random_model(**FAMILIES[name] | {"sliding_window": 32})
    engine = load(save(model, tmp_path), kv_tokens=128)
    engine.add(Request("long", ids(240), greedy(17)))
    tokens = [x.token_ids[0] for x in drain(engine)]
    assert_greedy(model, ids(240), tokens, TOKENS)  # 257 tokens, in a pool for 128

    engine = load(tmp_path)
    engine.add(Request("long", ids(250), greedy(17)))
    while not engine.step():
        pass
    engine.step()
    assert engine.usage().kv_blocks_in_use * engine.options.block_size < 250 / 2


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_request_that_moves_from_a_lost_worker_goes_on_with_the_same_tokens(family, name):
    folder, params = family(name)[1], greedy(30, temperature=1, seed=5)
    (whole,) = load(folder).generate([ids(23)], params)
    engine = load(folder)
    engine.add(Request("moved", ids(23), params, resumed=[whole.token_ids[:13]]))
    assert [x.token_ids[0] for x in drain(engine)] == whole.token_ids[13:]


@pytest.mark.parametrize("name", [x for x in HYBRIDS if FAMILIES[x].get("sliding_window")])
def test_a_context_within_the_window_gives_the_same_tokens(family, name):
    model, folder = family(name)
    (output,) = load(folder, max_context=9).generate([ids(4)], greedy(5))
    assert_greedy(model, ids(4), output.token_ids, TOKENS)
