"""Padded batches, replayed from recordings that are as strict as CUDA graphs."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.common.pipelines.files import read_pipelines
from volery.protos.pipeline.messages import CatalogueFile
from volery.workers import Pipeline
from volery.workers.devices import CudaGraph
from volery.workers.models.cache import ModelCache
from volery.workers.pipelines.graphs import beam
from volery.workers.pipelines.queue import PipelineQueue
from volery.workers.pipelines.runtime.capture import SpanRecorder
from volery.workers.pipelines.runtime.eager import EagerRuntime

from support.capture import HostAccess, record_tape
from support.engines import options
from support.pipelines import (
    REQUEST,
    assert_same,
    eager,
    everything,
    request,
    run_together,
    with_triton_kernels,
    write,
)

SEARCH = {
    "ask": {"kind": "template", "text": "{query}", "max_tokens": 20},
    "it": {"kind": "beam", "prompt": "ask", "width": 3, "steps": 4, "ignore_eos": True},
}


def captured(file, model, record=record_tape, **settings):
    (spec,) = read_pipelines([file])
    model_cache = ModelCache(str(model), options(device="cpu", max_step_tokens=128, **settings))
    return Pipeline(spec, model_cache, record=record)


def counting(replays):
    def record(run):
        replay = record_tape(run).replay
        return CudaGraph(lambda: replays.append(replay()))

    return record


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("everything"))


@pytest.fixture(scope="module")
def oracle(file, tiny):
    return eager(file, tiny[1])


@pytest.fixture(scope="module")
def replays():
    return []


@pytest.fixture(scope="module")
def pipeline(file, tiny, replays):
    pipeline = captured(file, tiny[1], counting(replays), overlap=True)
    pipeline.forms.finish_chores()
    return pipeline


@pytest.fixture
def search(tmp_path):
    return write(
        tmp_path, SEARCH, {"ids": "it.token_ids", "scores": "it.scores"}, {"query": "text"}
    )


def through_queue(queue, pipeline, requests, seconds=math.inf):
    jobs = [pipeline.prepare(str(i), inputs) for i, inputs in enumerate(requests)]
    for job in jobs:
        queue.add(job)
    ended = []
    while queue:
        ended += queue.advance(seconds)
    assert ended == jobs
    return [job.error or pipeline.result(job) for job in jobs]


@settings(max_examples=25)
@given(st.lists(REQUEST, min_size=1, max_size=9), st.sampled_from([0, math.inf]))
def test_replayed_and_overlapped_batches_agree_with_plain_runs(pipeline, oracle, requests, seconds):
    queue = PipelineQueue({"everything": pipeline})
    actual = through_queue(queue, pipeline, requests, seconds)
    expected = [oracle.run(**inputs) for inputs in requests]
    assert_same(actual, expected)
    assert [x.tokens for x in actual] == [x.tokens for x in expected]


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_every_call_of_a_model_is_replayed(pipeline, count, monkeypatch):
    called, call = set(), EagerRuntime._call
    monkeypatch.setattr(EagerRuntime, "_call", lambda x, y: called.add(y.node) or call(x, y))
    run_together(pipeline, [request("q" * i, exclude=["owl"] * i) for i in range(count)])
    assert called == {"blend", "best"}


def test_a_search_of_known_length_reads_nothing_between_its_steps(search, tiny, monkeypatch):
    replays = []
    pipeline = captured(search, tiny[1], counting(replays))
    pipeline.forms.finish_chores()
    replays.clear()
    runner, job = pipeline.forms.runners[0], pipeline.prepare("", {"query": "a"})
    runner.start([job])
    monkeypatch.setattr(torch.Tensor, "__bool__", None)
    assert runner.advance([job], math.inf)
    assert len(replays) == 1 + 4  # the prefill, and then one graph a token


def test_a_new_catalogue_is_searched_at_once_and_gets_graphs_of_its_own(file, tiny):
    replays = []
    pipeline, oracle = captured(file, tiny[1], counting(replays)), eager(file, tiny[1])
    pipeline.forms.finish_chores()
    before = [*pipeline.forms.runners[0].replays]
    content = CatalogueFile("words.txt", b"elk\nelkin\nibex\nshrew\nboars\nbat")  # the same shapes
    for x in (pipeline, oracle):
        x.swap("words", x.readers["words"].read(content))
    counts = []
    for _ in range(2):
        replays.clear()
        assert_same(pipeline.run(**request()), oracle.run(**request()))
        counts.append(len(replays))
        pipeline.forms.finish_chores()
    assert counts[0] < counts[1]
    after = set(map(id, pipeline.forms.runners[0].replays))
    assert [id(x) in after for x in before] == [not x.resident for x in before]


def test_requests_are_answered_between_the_recordings(search, tiny):
    pipeline, oracle = captured(search, tiny[1]), eager(search, tiny[1])
    queue, answered = PipelineQueue({"test": pipeline}), 0
    while pipeline.forms.has_chore():
        inputs = {"query": "ab" * (1 + answered % 9)}
        assert_same(through_queue(queue, pipeline, [inputs]), [oracle.run(**inputs)])
        answered += 1
    assert answered >= len(pipeline.forms.runners[0].replays) > 10


def test_the_next_batch_begins_before_the_last_is_read(search, tiny):
    pipeline, events = captured(search, tiny[1], record=None, overlap=True), []
    runner = pipeline.forms.runners[0]
    for name in ("start", "collect"):
        own = getattr(runner, name)
        setattr(runner, name, lambda *x, name=name, own=own: events.append(name) or own(*x))
    through_queue(PipelineQueue({"test": pipeline}), pipeline, [{"query": "a"}] * 24)
    assert events == ["start", "start", "collect", "start", "collect", "collect"]


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, bool, torch.nonzero])
def test_a_host_read_in_a_captured_step_is_caught(search, tiny, caplog, monkeypatch, read):
    own = beam._log_sum_exp
    monkeypatch.setattr(beam, "_log_sum_exp", lambda x: (read(x[0, :1]), own(x))[1])
    pipeline = captured(search, tiny[1])
    pipeline.forms.finish_chores()
    assert "FALLING BACK to no CUDA graphs for pipeline test" in caplog.text
    assert "during a capture" in caplog.text
    assert_same(pipeline.run(query="a"), eager(search, tiny[1]).run(query="a"))


def test_a_buffer_that_is_swapped_after_the_capture_is_caught(search, tiny, caplog, monkeypatch):
    record = SpanRecorder.record

    def with_other_buffers(*args):
        replay = record(*args)
        floats = {r: x.clone() for r, x in replay.inputs.items() if x.is_floating_point()}
        return replay._replace(inputs=replay.inputs | floats)

    monkeypatch.setattr(SpanRecorder, "record", with_other_buffers)
    pipeline = captured(search, tiny[1])
    pipeline.forms.finish_chores()
    assert "a replay gave another result" in caplog.text
    assert_same(pipeline.run(query="a"), eager(search, tiny[1]).run(query="a"))


@pytest.mark.parametrize("precision", ["full", "fp8-all"])
def test_the_launches_of_the_triton_kernels_read_nothing_on_the_host(file, family, precision):
    pipeline = with_triton_kernels(file, family("qwen3")[1], precision)
    stage, launched = pipeline.plan.stages[0], set()

    def launch(self, kernel, grid, *args, **options):
        launched.add(kernel.__name__)
        assert all(type(size) is int for size in grid)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("volery.kernels.gpu.kernels.TritonKernels.launch", launch)
        recorder = SpanRecorder(stage.program, EagerRuntime(stage.program), record_tape)
        for span in stage.program.spans:
            node = pipeline.plan.nodes[stage.program.instructions[span.first].node]
            sizes = span.shapes[0] | node.sizes(pipeline.catalogues)
            recorder.record(span, sizes, stage.resident(pipeline.catalogues))
    assert {"prefill", "shared_prefix", "merge_beams", "rope_store"} <= launched


def test_beams_are_ranked_on_logits_in_float32(search, tiny, monkeypatch):
    """`linear` has the type of the model, where close beams would tie."""
    pipeline, calls = eager(search, tiny[1]), []
    kernels = pipeline.plan.networks["it"].kernels
    logits = kernels.logits
    monkeypatch.setattr(kernels, "logits", lambda *x: calls.append(1) or logits(*x))
    pipeline.run(query="a")
    assert len(calls) == 4


def test_the_tape_refuses_an_upload():
    with pytest.raises(HostAccess):
        record_tape(lambda: torch.tensor([1, 2]))
