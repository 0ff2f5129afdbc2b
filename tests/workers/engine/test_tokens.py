"""Greedy tokens and logprobs equal transformers' in float32, however the engine arrives at them."""

import pytest
import torch

from volery.workers import Request

from support.engines import BLOCK, DEVICE, TOKENS, assert_idle, drain, greedy, ids, load
from support.models import FAMILIES, REAL_MODEL
from support.oracle import assert_greedy, logits_of

OUTPUT = 24
GREEDY = greedy(OUTPUT, logprobs=0)


@pytest.fixture(params=[*FAMILIES, "real"])
def case(request, family):
    """(a way to load an engine, prompts that share a prefix in part, the check of its outputs)"""
    if request.param == "real":
        model, tokenizer = request.getfixturevalue("real")
        opening = "The following is a list of well-known facts about the world, one on each line.\n"
        texts = [opening + "Water boils", opening + "The Moon", "def fibonacci(n):", "Hi", opening]
        prompts, source, allowed = [tokenizer.encode(text) for text in texts], REAL_MODEL, None
    else:
        (model, source), allowed = family(request.param), TOKENS
        prompts = [ids(21) + ids(9, 1), ids(21) + ids(3, 2), ids(1, 3), ids(BLOCK, 4), ids(70, 5)]

    def check(prompts, outputs):
        for prompt, output in zip(prompts, outputs, strict=True):
            assert (len(output.token_ids), output.finish_reason) == (OUTPUT, "length")
            assert_greedy(model, prompt, output.token_ids, allowed, output.logprobs)

    return lambda **options: load(source, **options), prompts, check


def test_alone(case):
    make, prompts, check = case
    engine = make(block_size=16)
    check(prompts, [engine.generate([prompt], GREEDY)[0] for prompt in prompts])


def test_batched_with_the_cache_cold_then_warm(case):
    make, prompts, check = case
    engine = make()
    cold, warm = (engine.generate(prompts, GREEDY) for _ in range(2))
    check(prompts * 2, cold + warm)
    assert cold[0].cached_tokens == 0
    assert [o.cached_tokens for o in warm] == [(len(p) - 1) // BLOCK * BLOCK for p in prompts]


def test_chunked(case):
    make, prompts, check = case
    check(prompts, make(max_step_tokens=7).generate(prompts, GREEDY))


def test_under_preemption(case):
    make, prompts, check = case
    tokens = max(map(len, prompts)) + OUTPUT + 3 * BLOCK
    if (engine := make(kv_tokens=tokens, max_step_tokens=32)).limits.windowed_tokens:
        engine = make(kv_tokens=tokens * 2 // 3, max_step_tokens=32)
    check(prompts, engine.generate(prompts, GREEDY))
    assert engine.usage().preemptions > 0
    assert_idle(engine)


def test_generate_in_transformers_gives_the_same_answer(real):
    model, tokenizer = real
    messages = [{"role": "user", "content": "Name three primary colours."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=60)
    expected = expected[0, len(prompt) :].tolist()
    (output,) = load(REAL_MODEL, block_size=16).generate([prompt], greedy(60, ignore_eos=False))
    assert output.token_ids == expected
    assert output.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_requests_that_join_a_running_batch(tiny):
    model, folder = tiny
    engine, outputs = load(folder, max_step_tokens=16), []
    prompts = {str(i): ids(5 + 11 * i, i % 3) for i in range(12)}
    for name, prompt in prompts.items():
        engine.add(Request(name, prompt, greedy(30)))
        outputs += engine.step() + engine.step()
    outputs += drain(engine)
    for name, prompt in prompts.items():
        tokens = [output.token_ids[0] for output in outputs if output.request_id == name]
        assert len(tokens) == 30
        assert_greedy(model, prompt, tokens, TOKENS)


def test_the_next_turn_finds_generated_tokens_in_the_cache(tiny):
    model, folder = tiny
    engine = load(folder)
    (first,) = engine.generate([ids(6)], greedy(15))
    prompt = ids(6) + first.token_ids + ids(5, 1)
    (second,) = engine.generate([prompt], greedy(8))
    assert second.cached_tokens == 20
    assert_greedy(model, prompt, second.token_ids, TOKENS)


@pytest.mark.parametrize("step_tokens", [5, 512])
def test_prompt_logprobs_are_whole_and_the_same_on_a_cache_hit(tiny, step_tokens):
    model, folder = tiny
    engine = load(folder, max_step_tokens=step_tokens)
    for prompt in (ids(3 * BLOCK + 2), ids(300), ids(1)):
        expected = logits_of(model, prompt).log_softmax(-1)
        for _ in range(2):
            _, output = engine.generate([ids(3, 9), prompt], greedy(1, prompt_logprobs=1))
            first, *rest = output.prompt_logprobs
            assert (first.token_id, first.logprob) == (prompt[0], None)
            assert [entry.token_id for entry in rest] == prompt[1:]
            for entry, row in zip(rest, expected, strict=False):
                assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=2e-4)
                assert [top.token_id for top in entry.top] == [row[:TOKENS].argmax()]


def test_prompt_logprobs_survive_preemption_in_mid_prompt(tiny):
    model, folder = tiny
    engine = load(folder, kv_tokens=48, max_step_tokens=3)
    params = [greedy(30), greedy(2, prompt_logprobs=0, n=2)]
    _, output, _ = engine.generate([ids(4), ids(36, 1)], params)
    assert engine.usage().preemptions > 0
    table = logits_of(model, ids(36, 1)).log_softmax(-1)
    expected = [table[i, token].item() for i, token in enumerate(ids(36, 1)[1:])]
    assert [x.logprob for x in output.prompt_logprobs[1:]] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("block_size", [4, 16])
def test_nan_in_unused_slots_changes_nothing(tiny, block_size):
    results = []
    for fill in (0, torch.nan):
        engine = load(tiny[1], block_size=block_size)
        for cache in engine.runner.cache.layers:
            cache.fill_(fill)
        results.append(engine.generate([ids(1), ids(block_size + 1, 1)], greedy(6, logprobs=20)))
    assert results[0] == results[1]


@pytest.mark.skipif(DEVICE != "cpu", reason="kv_dtype is for a CPU")
def test_a_float16_cache_stays_close_to_transformers(real):
    model, tokenizer = real
    prompt = tokenizer.encode("Puffins nest on sea cliffs, where they lay one egg a year. " * 3)
    engine = load(REAL_MODEL, kv_dtype="float16", block_size=16)
    assert engine.runner.cache.layers[0].dtype == torch.float16
    (output,) = engine.generate([prompt], greedy(30, logprobs=0))
    table = logits_of(model, prompt + output.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
    expected = table[range(30), output.token_ids].tolist()
    assert [x.logprob for x in output.logprobs] == pytest.approx(expected, abs=0.02)
