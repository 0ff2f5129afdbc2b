"""Admission, cancellation, failure and memory."""

import gc
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from torch.profiler import profile

from volery.common.hub import find_model
from volery.common.text.vocabulary import Vocabulary
from volery.kernels.reference import Kernels
from volery.workers import (
    Engine,
    EngineOptions,
    InvalidRequest,
    Request,
    SamplingParams,
    SetupError,
)
from volery.workers.engine.execution.memory import step_bytes
from volery.workers.engine.sampling.choice import Choice
from volery.workers.models.checkpoint import Checkpoint
from volery.workers.models.config import parse_config, read_config
from volery.workers.models.loader import build_decoder, load_network

from support.engines import BLOCK, assert_idle, drain, greedy, ids, load
from support.models import FAMILIES, REAL_MODEL, random_model, save


def test_what_can_never_fit_the_pool_is_refused_and_blocks_nobody(tiny):
    engine = load(tiny[1], kv_tokens=6 * BLOCK)
    with pytest.raises(InvalidRequest, match=r"prompt: 28 tokens .* is 24 tokens .*KV pool"):
        engine.add(Request("long prompt", ids(7 * BLOCK), greedy(1)))
    with pytest.raises(InvalidRequest, match=r"max_tokens: 12 .* is 24 tokens .*KV pool"):
        engine.add(Request("long output", ids(5 * BLOCK), greedy(3 * BLOCK)))
    unbounded, small = engine.generate([ids(5 * BLOCK), ids(3)], [greedy(None), greedy(2)])
    assert (len(unbounded.token_ids), unbounded.finish_reason) == (BLOCK, "length")
    assert len(small.token_ids) == 2


def test_the_context_limit_can_be_reached_but_not_passed(tiny):
    engine = load(tiny[1], max_context=10)
    assert [len(o.token_ids) for o in engine.generate([ids(9), ids(3)], greedy(None))] == [1, 7]
    with pytest.raises(InvalidRequest, match=r"is 10 tokens \(max_context\)"):
        engine.generate([ids(3), ids(10)])
    assert_idle(engine)


@pytest.mark.parametrize("prompt", [[], [[]], ["a", ""], "text", [1.0], [None]])
def test_a_prompt_that_is_not_token_ids_is_refused(tiny, prompt):
    engine = load(tiny[1])
    with pytest.raises(InvalidRequest, match="prompt"):
        engine.add(Request("bad", prompt, greedy(1)))
    assert_idle(engine)


def test_numpy_ids_are_token_ids(tiny):
    plain, array = load(tiny[1]).generate(
        [ids(5), np.array(ids(5))], greedy(4, repetition_penalty=2)
    )
    assert plain.token_ids == array.token_ids


def test_a_live_id_cannot_be_used_twice(tiny):
    engine = load(tiny[1])
    engine.add(Request("twin", ids(3), greedy(5)))
    with pytest.raises(InvalidRequest, match="twin"):
        engine.add(Request("twin", ids(4), greedy(9)))
    assert len(drain(engine)) == 5
    engine.add(Request("twin", ids(4), greedy(9)))
    assert len(drain(engine)) == 9


@pytest.mark.parametrize("state", ["queued", "mid-prefill", "decoding", "preempted"])
def test_cancelling_returns_everything_to_idle(tiny, state):
    engine = load(tiny[1], kv_tokens=10 * BLOCK, max_step_tokens=8)
    for turn in range(50):
        engine.add(Request("other", ids(2, turn), greedy(24)))
        engine.add(Request("victim", ids(20, 100 + turn), greedy(18, n=2)))
        preemptions, outputs = engine.usage().preemptions, []
        while not {
            "queued": True,
            "mid-prefill": engine.usage().running == 2,
            "decoding": any(output.request_id == "victim" for output in outputs),
            "preempted": engine.usage().preemptions > preemptions,
        }[state]:
            outputs += engine.step()
        engine.cancel("victim")
        rest = drain(engine)
        assert {output.request_id for output in rest} == {"other"}
        assert sum(output.request_id == "other" for output in outputs + rest) == 24
        assert_idle(engine)
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x) is Choice and x.request_id == "victim"]


def test_nan_scores_fail_their_request_alone(tmp_path):
    model = random_model(**FAMILIES["qwen3"])
    model.model.embed_tokens.weight.data[299] = torch.nan
    engine = load(save(model, tmp_path))
    (expected,) = engine.generate([ids(6)], greedy(8))
    engine.add(Request("poisoned", [1, 299], SamplingParams(n=2, top_p=0.5, top_k=5, logprobs=2)))
    engine.add(Request("sound", ids(6), greedy(8)))
    failure, *outputs = drain(engine)
    assert (failure.request_id, "NaN" in failure.error) == ("poisoned", True)
    assert [output.token_ids[0] for output in outputs] == expected.token_ids
    assert_idle(engine)


@pytest.mark.parametrize("kv_dtype", ["auto", "float16"])
def test_the_pool_takes_what_the_workers_share_leaves(kv_dtype):
    folder = find_model(REAL_MODEL)
    options = EngineOptions(device="cpu", memory_fraction=0.5, kv_dtype=kv_dtype)
    decoder = load_network(read_config(folder), Checkpoint.open(folder).tensors()[1].read, options)
    vocabulary = Vocabulary.without_text(decoder.config.vocab_size)
    held, total = psutil.Process().memory_info().rss, psutil.virtual_memory().total
    share = (held + 2e9) / (0.5 * total)

    pool = sum(c.nbytes for c in Engine(decoder, vocabulary, options, share).runner.cache.layers)

    assert pool == pytest.approx(2e9 - step_bytes(decoder, 256, 512, drafts=True), rel=0.05)
    with pytest.raises(SetupError, match=r"no memory is left .* raise memory_fraction"):
        Engine(decoder, vocabulary, options, share=1e-4)
    with pytest.raises(SetupError, match=r"kv_tokens 10000000000 needs .* GB"):
        Engine(decoder, vocabulary, EngineOptions(kv_tokens=10**10))


@pytest.mark.parametrize(("vocab", "running"), [(320, 4), (20_000, 4), (20_000, 64)])
def test_the_reserve_covers_the_worst_step_of_the_hungriest_kernels(vocab, running):
    model = random_model(**FAMILIES["qwen3"], vocab_size=vocab)

    kernels, tensors = Kernels(torch.device("cpu"), torch.float32), model.state_dict()
    decoder = build_decoder(
        parse_config(model.config.to_dict()), lambda n, _: tensors[n], kernels, 512
    )
    options = EngineOptions(kv_tokens=4096, max_running=running, max_step_tokens=512)
    engine = Engine(decoder, Vocabulary.without_text(vocab), options)
    params = SamplingParams(max_tokens=2, n=running, top_p=0.9, logprobs=20, prompt_logprobs=20)

    with profile(profile_memory=True) as trace:
        engine.generate([ids(510)], params)

    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()
    assert peak <= step_bytes(decoder, running, 512) <= 10 * peak


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("volery.client", "torch ray"),
        ("volery.bench.suites.gpu.pipelines", "ray grpc"),
        ("volery.cluster.cli", "torch ray"),
        ("volery.cluster.app", "torch"),
    ],
)
def test_importing_does_not_load_what_is_not_needed(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded
    assert set(absent.split()).isdisjoint(loaded)
