"""The text is the same whatever is drafted, and drafts follow their gain."""

import json
import random
from array import array
from dataclasses import replace

import pytest
import torch

from volery.workers import Request, SamplingParams, SetupError
from volery.workers.engine.speculation import suffix
from volery.workers.engine.speculation.costs import DraftCosts
from volery.workers.engine.speculation.suffix import Answers, SuffixMatcher

from support.capture import record_tape
from support.engines import DEVICE, TOKENS, assert_idle, drain, eager, greedy, ids, load
from support.models import (
    EN,
    EOS,
    FAMILIES,
    GO,
    HYBRIDS,
    OK,
    byte_tokenizer,
    random_model,
    save,
    scripted_model,
)
from support.oracle import assert_greedy
from support.processes import python

SCHEMA = {
    "type": "object",
    "properties": {"temperature": {"type": "boolean"}, "wind_direction": {"enum": ["N", "S"]}},
    "required": ["temperature", "wind_direction"],
    "additionalProperties": False,
}
PARAMS = [
    greedy(40, logprobs=2, prompt_logprobs=1),
    SamplingParams(seed=1, n=2, max_tokens=40, temperature=0.7, top_p=0.9, ignore_eos=True),
    greedy(40, repetition_penalty=1.3, frequency_penalty=0.2, logit_bias={5: 1}, logprobs=1),
    SamplingParams(seed=2, max_tokens=40, stop_token_ids=range(0, 300, 15), stop=["a", "zq"]),
    SamplingParams(seed=3, max_tokens=40, regex="(ab|c[0-9]){3,9}"),
    SamplingParams(seed=4, max_tokens=90, json_schema=json.dumps(SCHEMA), presence_penalty=0.5),
]
PROMPTS = [ids(11 + 3 * i, i) for i in range(len(PARAMS))]


def with_hints(engine, outputs, wrong=0.15):
    """As earlier answers: these, with some tokens changed."""
    draws = random.Random(0)
    for output in outputs:
        tokens = [x if draws.random() > wrong else draws.randrange(256) for x in output.token_ids]
        engine.speculator._answers.add(("", b""), array("i", tokens))
    return eager(engine)


def assert_same(outputs, expected):
    for a, b in zip(outputs, expected, strict=True):
        assert (a.token_ids, a.text, a.finish_reason) == (b.token_ids, b.text, b.finish_reason)
        scores = [[x.logprob for x in o.prompt_logprobs[1:] + o.logprobs] for o in (a, b)]
        assert scores[0] == pytest.approx(scores[1], abs=5e-4)


def assert_some_right_and_some_wrong(engine):
    usage = engine.usage()
    assert 10 < usage.accepted_draft_tokens < usage.draft_tokens
    assert_idle(engine)


@pytest.mark.parametrize("name", ["llama3", "mixtral", *HYBRIDS])
def test_suffix_drafts_change_nothing(family, name):
    model, folder = family(name)
    expected = load(folder).generate(PROMPTS, PARAMS)
    engine = with_hints(load(folder, speculate="suffix", kv_tokens=8192), expected)
    assert_same(outputs := engine.generate(PROMPTS, PARAMS), expected)
    assert_greedy(model, PROMPTS[0], outputs[0].token_ids, TOKENS)
    assert_some_right_and_some_wrong(engine)
    turn = PROMPTS[2] + outputs[3].token_ids  # from what the drafts have left in the cache
    (later,) = engine.generate([turn], greedy(5))
    assert later.cached_tokens == (len(turn) - 1) // 4 * 4
    assert_greedy(model, turn, later.token_ids, TOKENS)


def near_copy(name, folder):
    draft = random_model(**FAMILIES[name])
    for tensor in draft.parameters():
        tensor.data += 0.02 * tensor.data.std().nan_to_num() * torch.randn_like(tensor)
    return str(save(draft, folder))


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "mistral_window", "qwen3_5"])
def test_a_draft_model_changes_nothing(family, tmp_path, name):
    folder = family(name)[1]
    engine = eager(load(folder, speculate=near_copy(name, tmp_path), kv_tokens=8192), 0.1)
    assert_same(engine.generate(PROMPTS, PARAMS), load(folder).generate(PROMPTS, PARAMS))
    assert_some_right_and_some_wrong(engine)
    assert engine.speculator.model.runner.cache.blocks.num_in_use == 0


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_right_at_any_temperature(family, name):
    folder, params = family(name)[1], SamplingParams(seed=1, max_tokens=99, ignore_eos=True)
    engine = eager(load(folder, speculate=str(folder), kv_tokens=8192), 0.3)
    engine.generate([ids(9)], params)
    assert engine.usage().accepted_draft_tokens > max(0.8 * engine.usage().draft_tokens, 30)


@pytest.mark.parametrize("name", ["llama3", "gemma3", "qwen3_5"])
def test_drafts_work_with_overlap_graphs_preemption_and_tiers(family, name):
    folder = family(name)[1]
    expected = load(folder).generate(PROMPTS, PARAMS)
    pool = {"llama3": 160, "gemma3": 80, "qwen3_5": 4096}[name]
    settings = {"kv_tokens": pool, "host_kv_tokens": 4096, "max_step_tokens": 24, "max_running": 5}
    engine = with_hints(load(folder, speculate="suffix", overlap=True, **settings), expected)
    if DEVICE == "cpu":
        engine.runner.use_graphs(record_tape)
    assert_same(engine.generate(PROMPTS, PARAMS), expected)
    assert engine.usage().preemptions or name == "qwen3_5"
    assert_some_right_and_some_wrong(engine)


def test_a_request_that_moves_goes_on_with_the_same_tokens(tiny):
    (whole,) = load(tiny[1]).generate([ids(9)], params := replace(PARAMS[1], n=1))
    engine = with_hints(load(tiny[1], speculate="suffix"), [whole])
    engine.add(Request("moved", ids(9), params, resumed=[whole.token_ids[:7]]))
    assert [x.token_ids[0] for x in drain(engine)] == whole.token_ids[7:]
    assert_some_right_and_some_wrong(engine)


def test_tokens_that_a_grammar_forces_take_no_step_of_their_own(tiny):
    engine, steps = eager(load(tiny[1], speculate="suffix"), 0.6), 0
    params = SamplingParams(seed=0, regex="[0-9]{2} is the number of [a-z] that we need")
    engine.add(Request("a", ids(5), params))
    while engine.busy:
        steps += bool(engine.step())
    assert steps < 12


@pytest.mark.parametrize(
    ("params", "text", "count"),
    [({"stop": [" END"]}, "bcgo", 5), ({}, "bcgo ENDok", 7), ({"max_tokens": 4}, "bcgo EN", 4)],
)
def test_a_right_draft_that_passes_the_end_is_cut_there(tmp_path, params, text, count):
    script = [*b"abc", GO, EN, *b"D", OK, EOS, *b"xyz"]
    engine = eager(load(save(scripted_model(script), tmp_path), speculate="suffix"))
    (output,) = engine.generate([[*script, *b"a"]], SamplingParams(temperature=0, **params))
    assert (output.text, len(output.token_ids)) == (text, count)
    assert engine.usage().accepted_draft_tokens
    assert_idle(engine)


def test_earlier_answers_help_their_own_tenant_and_salt_alone(tiny):
    engine = eager(load(tiny[1], speculate="suffix"), 0.3)

    def accepted(tenant, namespace=b""):
        before = engine.usage().accepted_draft_tokens
        params = SamplingParams(seed=0, temperature=3, max_tokens=60, ignore_eos=True)
        engine.add(Request("a", ids(5), params, namespace, tenant=tenant))
        drain(engine)
        return engine.usage().accepted_draft_tokens - before

    assert max(accepted("a"), accepted("b"), accepted("a", b"salt")) < 3
    assert accepted("a") > 40


def test_guesses_that_are_wrong_stop_being_drafted(tiny):
    engine = eager(load(tiny[1], speculate="suffix"), 0.15)
    params = SamplingParams(seed=0, temperature=99, max_tokens=200, ignore_eos=True)
    engine.generate([ids(300)], params)
    assert engine.usage().draft_tokens < 15


def test_a_draft_model_with_another_tokenizer_is_refused(tiny, tmp_path):
    save(random_model(**FAMILIES["qwen3"]), tmp_path)
    (tokenizer := byte_tokenizer()).add_tokens(["more"])
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"--speculate .* its token 300 is b'more' and not b''"):
        load(tiny[1], speculate=str(tmp_path))


def test_a_match_is_the_longest_and_then_the_latest():
    draws = random.Random(0)
    for _ in range(300):
        tokens = draws.choices([0, 1, 0xD800, 70_000], k=draws.randint(1, 60))

        def length(end, tokens=tokens):
            return max(
                n
                for n in range(min(end, 32) + 1)
                if tokens[end - n : end] == tokens[len(tokens) - n :]
            )

        best, end = max((length(end), end) for end in range(len(tokens)))
        guesses = SuffixMatcher(False).guess(array("i", tokens), "", 5)
        assert [x.token_id for x in guesses] == tokens[end : end + 5] * bool(best)


def test_the_answers_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(suffix, "MOST_TOKENS_EACH", 500)
    monkeypatch.setattr(suffix, "MOST_TOKENS", 1000)
    answers = Answers()
    for owner in "aaabc":
        answers.add(owner, array("i", ids(299)))
    assert [len(answers.of(owner)) for owner in "abc"] == [0, 300, 300]


@pytest.mark.parametrize(
    ("token_s", "entry_s", "free"), [(0.002, 0, 0), (0.0001, 0.005, 0), (0.003, 0, 4)]
)
def test_a_drafts_cost_is_found_among_noise_and_drift(token_s, entry_s, free):
    costs, draws = DraftCosts(), random.Random(0)
    costs.note_step(512, 512 * token_s * 0.7)
    for step in range(400):
        drafted, plain_s = draws.choice([0, 0, 1, 3, 8, 16]), 0.02 + step * 1e-5
        seconds = (
            plain_s + max(drafted - free, 0) * token_s + bool(drafted) * entry_s
        ) * draws.gauss(1, 0.05)
        costs.note_decoding(1, drafted, 1, seconds + 0.5 * (step % 97 == 0), 0)
    prices = costs.prices(1)
    for drafted in (2, 16):
        found = (prices.entry + sum(map(prices.token, range(drafted)))) / prices.second
        assert found == pytest.approx(entry_s + max(drafted - free, 0) * token_s, abs=0.003)
    assert costs.prices(8) is None


def test_drafts_work_on_two_ranks(family):
    model, folder = family("qwen3_5")
    result = python(f"from support.two_ranks import lead; lead('{folder}', {ids(9)}, drafts=True)")
    accepted, tokens = map(json.loads, result.stdout.splitlines()[-2:])
    assert_greedy(model, ids(9), tokens, TOKENS)
    assert accepted
