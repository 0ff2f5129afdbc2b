"""Overlapped steps and padded, replayed ones. On a CPU, a tape stands in for a CUDA graph."""

import json
import random
from functools import partial
from itertools import product

import pytest
import torch

from volery.workers import Engine, EngineOptions, Request, SamplingParams
from volery.workers.devices import CudaGraph
from volery.workers.engine.execution.inputs import StepShape, padded_shapes
from volery.workers.models import loader

from support.capture import record_tape
from support.engines import DEVICE, TOKENS, assert_idle, drain, greedy, ids, load
from support.models import EOS, FAMILIES, HYBRIDS, random_model, save, scripted_model
from support.oracle import assert_greedy
from support.processes import python


def fast(folder, **settings):
    engine = load(folder, overlap=True, **settings)
    if DEVICE == "cpu":
        engine.runner.use_graphs(record_tape)
    assert engine.runner._most_recorded, "it has fallen back"
    for cache in engine.runner.cache.layers:
        cache.fill_(torch.nan)
    return engine


def plain(folder, **settings):
    return load(folder, overlap=False, cuda_graphs=False, **settings)


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_are_transformers_through_chunks_groups_and_preemption(family, name):
    model, folder = family(name)
    kv_tokens = 240 if "sliding_window" in HYBRIDS.get(name, ()) else 600
    engine = fast(folder, kv_tokens=kv_tokens, max_step_tokens=99, max_running=13)
    prompts = [ids(130 + 30 * g, g) + ids(1 + i, 9 + i) for i in range(5) for g in range(3)]
    outputs = engine.generate(prompts, [greedy(20 + 3 * i) for i in range(15)])
    for i, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        assert len(output.token_ids) == 20 + 3 * i
        assert_greedy(model, prompt, output.token_ids, TOKENS)
    assert engine.usage().preemptions > 0
    assert_idle(engine)


def test_whatever_depends_on_the_last_token_sees_it(tiny):
    params = [
        greedy(30, repetition_penalty=1.8, frequency_penalty=0.5),
        SamplingParams(seed=1, n=3, max_tokens=30, top_p=0.9, stop_token_ids=range(0, 300, 9)),
        SamplingParams(seed=2, max_tokens=30, regex="(ab|c[0-9]){3,9}"),
        greedy(5, logprobs=2, prompt_logprobs=2),
    ]
    prompts = [ids(40, i) for i in range(4)]
    ours, expected = (
        x(tiny[1], max_step_tokens=24).generate(prompts, params) for x in (fast, plain)
    )
    assert {"stop", "length"} == {x.finish_reason for x in expected}
    for a, b in zip(ours, expected, strict=True):
        assert (a.token_ids, a.text, a.finish_reason) == (b.token_ids, b.text, b.finish_reason)
        scores = [[x.logprob for x in o.prompt_logprobs[1:] + o.logprobs] for o in (a, b)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-4)


def test_a_step_is_queued_before_the_last_ones_tokens_are_returned(tmp_path):
    engine = fast(save(scripted_model([1, 2, 3, EOS, 4]), tmp_path))
    engine.add(Request("a", [1], SamplingParams(temperature=0)))
    steps = [[x.token_ids[0] for x in engine.step()] for _ in range(4)]
    assert steps == [[], [2], [3], [EOS]]
    assert_idle(engine)
    assert engine.step() == []


def test_cancelling_at_any_step_spoils_neither_the_others_nor_the_cache(tiny):
    model, folder = tiny
    engine, draws = fast(folder, kv_tokens=64, max_step_tokens=8), random.Random(0)
    for turn in range(30):
        prompt, outputs = ids(draws.randint(1, 20), turn), []
        engine.add(Request("other", ids(3, 50 + turn), greedy(25)))
        engine.add(Request("victim", prompt, greedy(30, n=2)))
        for _ in range(turn):
            outputs += engine.step()
        engine.cancel("victim")
        prompt += [x.token_ids[0] for x in outputs if (x.request_id, x.index) == ("victim", 0)]
        engine.add(Request("victim", prompt, greedy(6)))
        rest = drain(engine)
        for name, start, own in (("other", ids(3, 50 + turn), outputs), ("victim", prompt, [])):
            tokens = [x.token_ids[0] for x in own + rest if x.request_id == name]
            assert len(tokens) == (25 if name == "other" else 6)
            assert_greedy(model, start, tokens, TOKENS)
        assert_idle(engine)


@pytest.mark.parametrize("shape", [StepShape(6, 6, 0), StepShape(6, 6, 3), StepShape(32, 13, 6)])
def test_the_launches_of_the_triton_kernels_read_nothing_on_the_host(tiny, monkeypatch, shape):
    triton_kernels, launched = (
        pytest.importorskip("volery.kernels.gpu.kernels").TritonKernels,
        set(),
    )
    monkeypatch.setattr(triton_kernels, "launch", lambda _, x, *a, **k: launched.add(x.__name__))
    monkeypatch.setattr(loader, "select_kernels", lambda at, dtype, _: triton_kernels(at, dtype))
    record_tape(partial(plain(tiny[1], device="cpu").runner._forward, shape))
    assert {"decode", "merge"} < launched
    assert ("shared_prefix" in launched, "prefill" in launched) == (
        shape.groups > 0,
        shape.tokens > 6,
    )


def test_a_host_read_in_a_step_is_caught(tiny, caplog, monkeypatch):
    engine = plain(tiny[1], device="cpu")
    embed = engine.runner.decoder.kernels.embed
    monkeypatch.setattr(
        engine.runner.decoder.kernels, "embed", lambda x, y: (x[0].item(), embed(x, y))[1]
    )
    engine.runner.use_graphs(record_tape)
    assert (engine.runner.num_graphs, "during a capture" in caplog.text) == (0, True)


def cannot_record(run):
    run()
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("record", [cannot_record, lambda run: CudaGraph(list)])
def test_graphs_that_fail_or_replay_wrongly_are_told_of_and_change_no_token(tiny, caplog, record):
    engine = plain(tiny[1])
    engine.runner.use_graphs(record)
    (output,) = engine.generate([ids(9)], greedy(8))
    assert_greedy(tiny[0], ids(9), output.token_ids, TOKENS)
    assert caplog.text.count("FALLING BACK") == 1


@pytest.mark.parametrize("wrong", [False, True])
def test_a_gang_falls_back_as_one_if_another_ranks_replay_is_wrong(tiny, wrong):
    result = python(f"from support.two_ranks import lead; lead('{tiny[1]}', {ids(9)}, {wrong})")
    assert_greedy(tiny[0], ids(9), json.loads(result.stdout.splitlines()[-1]), TOKENS)
    assert result.stderr.count("FALLING BACK") == wrong


def test_a_failed_draw_feeds_no_bad_id_to_the_next_step(tmp_path):
    model = random_model(**FAMILIES["qwen3"])
    model.model.embed_tokens.weight.data[299] = torch.nan
    engine = fast(save(model, tmp_path))
    engine.add(Request("poisoned", [1, 299], SamplingParams(top_p=0.5, logprobs=2)))
    engine.add(Request("sound", ids(6), greedy(8)))
    failure, *outputs = drain(engine)
    assert (failure.request_id, "NaN" in failure.error) == ("poisoned", True)
    assert_greedy(model, ids(6), [x.token_ids[0] for x in outputs], TOKENS)


@pytest.mark.parametrize("most", [StepShape(99, 13, 6), StepShape(50, 50, 25), StepShape(1, 1, 0)])
def test_a_padded_shape_holds_the_step_and_fits_the_buffer(most):
    for tokens, sequences, groups, _ in product(*(range(n + 1) for n in most)):
        if 0 < sequences <= tokens and 2 * groups <= sequences:
            padded = (shape := StepShape(tokens, sequences, groups)).padded(most)
            assert all(a <= b <= c for a, b, c in zip(shape, padded, most, strict=True))
            assert (padded.tokens > padded.sequences) == (tokens > sequences)
            assert padded.tokens < 1.5 * tokens


def test_the_shapes_of_a_default_worker_are_few_and_all_known_at_the_start():
    most = StepShape(8192, 256, 128)
    steps = product(range(1, 2049), [*range(1, 20), 64, 65, 256], [0, 1, 2, 8, 9, 17, 65])
    shapes = {StepShape(t, s, g).padded(most) for t, s, g in steps if 2 * g <= s <= t}
    assert shapes <= set(known := padded_shapes(most, 2048, grouped=True))
    assert len(known) < 150


def test_nothing_is_recorded_while_serving(tiny):
    engine = fast(tiny[1], kv_tokens=600, max_step_tokens=99, max_running=13)
    recorded = engine.runner.num_graphs
    engine.generate([ids(140) + ids(1 + 9 * i, i) for i in range(12)], greedy(9))
    assert engine.runner.num_graphs == recorded


@pytest.mark.skipif(DEVICE != "cuda", reason="needs VOLERY_TEST_DEVICE=cuda")
def test_no_operation_of_a_step_waits_for_the_gpu(tiny):
    engine = Engine.load(tiny[1], EngineOptions(kv_tokens=4096, dtype="bfloat16"))
    params = [
        greedy(9, logprobs=3, prompt_logprobs=3, repetition_penalty=2, logit_bias={3: 1}),
        SamplingParams(max_tokens=9, n=4, top_k=9, top_p=0.9, min_p=0.1, regex="[a-z]+"),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(engine.generate([ids(200), ids(150, 1)], params)) == 5
    finally:
        torch.cuda.set_sync_debug_mode("default")
