import json
import math
from collections import Counter

import pytest
import torch
import transformers

from volery.workers import SamplingParams

from support.engines import TOKENS, greedy, ids, load
from support.models import save, scripted_model
from support.oracle import logits_of


def seeded(seed, max_tokens=20, **params):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **params)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.7},
        {"temperature": 2.0, "top_k": 9},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 3.0, "top_k": 30, "top_p": 0.8, "min_p": 0.3},
    ],
)
def test_draws_follow_the_distribution_of_transformers_warpers(tiny, params):
    model, folder = tiny
    scores = logits_of(model, ids(3))[-1:, :TOKENS]
    for name, value in params.items():
        warper = getattr(transformers, name.title().replace("_", "") + "LogitsWarper")
        scores = warper(value)(None, scores)
    expected = scores[0].softmax(0) * 4096

    outputs = load(folder).generate(
        [ids(3)] * 32, [seeded(i, 1, n=128, **params) for i in range(32)]
    )

    counts = torch.tensor([output.token_ids[0] for output in outputs]).bincount(minlength=TOKENS)
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_penalties_and_bias_follow_their_definitions_row_by_row(tiny):
    model, folder = tiny
    batch = [
        greedy(40, repetition_penalty=1.8),
        greedy(40),
        greedy(40, presence_penalty=-1.5, frequency_penalty=0.4),
        greedy(40, logit_bias={7: 6.5, 9: -100}, frequency_penalty=1, repetition_penalty=0.6),
    ]
    outputs = load(folder).generate([ids(30)] * 4, batch)
    assert len({tuple(output.token_ids) for output in outputs}) == 4
    for p, output in zip(batch, outputs, strict=True):
        logits = logits_of(model, ids(30) + output.token_ids)[29:-1, :TOKENS]
        repetition = transformers.RepetitionPenaltyLogitsProcessor(float(p.repetition_penalty))
        for i, row in enumerate(logits):
            row = repetition(torch.tensor([ids(30) + output.token_ids[:i]]), row[None])[0]
            for token, count in Counter(output.token_ids[:i]).items():
                row[token] -= p.presence_penalty + p.frequency_penalty * count
            for token, bias in p.logit_bias.items():
                row[token] += bias
            assert output.token_ids[i] == row.argmax()


def test_a_seed_gives_the_same_tokens_alone_batched_preempted_and_resumed(tiny):
    (alone,) = load(tiny[1]).generate([ids(9)], seeded(11))
    crowded = load(tiny[1], kv_tokens=48, max_step_tokens=8)
    others = [seeded(None), seeded(None, top_p=0.5), greedy(20)]
    outputs = crowded.generate([ids(7, 1), ids(8, 2), ids(5, 3), ids(9)], [*others, seeded(11)])
    assert crowded.usage().preemptions > 0
    assert outputs[-1].token_ids == alone.token_ids
    (resumed,) = crowded.generate([ids(9) + alone.token_ids[:8]], seeded(11, 12))
    assert resumed.token_ids == alone.token_ids[8:]


def test_choices_seeds_and_unseeded_requests_are_independent(tiny):
    engine = load(tiny[1])
    params = [seeded(1, n=3), seeded(2, n=3), seeded(None), seeded(None)]
    first, again = ([o.token_ids for o in engine.generate([ids(9)] * 4, params)] for _ in range(2))
    assert len(set(map(tuple, first))) == 8
    assert first[:6] == again[:6]
    assert first[6:] != again[6:]


@pytest.mark.parametrize(
    "params", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-40}]
)
def test_the_narrowest_settings_are_greedy(tiny, params):
    narrow, best = load(tiny[1]).generate([ids(5)] * 2, [seeded(0, **params), greedy(20)])
    assert narrow.token_ids == best.token_ids


def test_logprobs_are_the_models_own_and_always_finite(tiny):
    model, folder = tiny
    params = seeded(3, 10, logprobs=5, top_k=1, temperature=0.1, logit_bias={8: 100})
    plain, output = load(folder).generate([ids(4, 1), ids(6)], [greedy(10), params])
    assert plain.logprobs == []
    json.dumps(output.logprobs, allow_nan=False)
    table = logits_of(model, ids(6) + output.token_ids)[5:-1].log_softmax(-1)
    for entry, row in zip(output.logprobs, table, strict=True):
        assert (entry.token_id, entry.logprob) == (8, pytest.approx(row[8].item(), abs=2e-4))
        best = row[:TOKENS].topk(5)
        assert [top.token_id for top in entry.top] == best.indices.tolist()
        assert [top.logprob for top in entry.top] == pytest.approx(best.values.tolist(), abs=2e-4)


def test_impossible_tokens_are_clamped_or_dropped(tmp_path):
    model = scripted_model([1, 2])
    model.lm_head.weight.data[:, 1] = -3e38  # overflows to minus infinity
    model.lm_head.weight.data[2, 1] = 1
    engine = load(save(model, tmp_path))
    (output,) = engine.generate([[1, 3, 1]], greedy(1, logprobs=5, prompt_logprobs=5))
    assert [top.token_id for top in output.logprobs[0].top] == [2]
    assert output.prompt_logprobs[1].logprob == -9999
    assert math.isclose(output.logprobs[0].logprob, 0)
