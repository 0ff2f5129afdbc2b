"""Independent nodes on streams of their own. Stand-ins note what each stream has waited for."""

import pytest
import torch

from volery.common.pipelines.files import read_pipelines
from volery.workers import Pipeline
from volery.workers.devices import Streams
from volery.workers.models.cache import ModelCache
from volery.workers.pipelines.runtime.eager import EagerRuntime

from support.engines import options
from support.pipelines import assert_same, eager, everything, request


class Queue:
    def __init__(self):
        self.follows = set()  # the calls that end before its next one starts

    def wait_stream(self, other):
        self.follows |= other.follows


@pytest.fixture
def present(monkeypatch):
    present = [Queue()]
    monkeypatch.setattr(torch.cuda, "Stream", Queue)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: present[-1])
    monkeypatch.setattr(torch.cuda, "set_stream", present.append)
    return present


def with_streams(folder, model):
    (spec,) = read_pipelines([everything(folder)])
    return Pipeline(spec, ModelCache(str(model), options(device="cpu")), streams=Streams(4))


@pytest.mark.parametrize("seconds", [0, 60])
def test_each_call_follows_what_it_reads_and_model_nodes_need_not_follow_each_other(
    tiny, tmp_path, present, monkeypatch, seconds
):
    pipeline, real, writers, calls = with_streams(tmp_path, tiny[1]), EagerRuntime._call, {}, []
    pipeline.forms.finish_chores()

    def call(runtime, step):
        follows = present[-1].follows
        assert {writers.get((runtime, x.number)) for x in step.inputs} - {None} <= follows
        calls.append((step.node, {calls[i][0] for i in follows}))
        follows.add(len(calls) - 1)
        writers.update({(runtime, x.number): len(calls) - 1 for x in step.outputs})
        real(runtime, step)

    monkeypatch.setattr(EagerRuntime, "_call", call)
    for _ in pipeline.execute([pipeline.prepare("", request())], lambda: seconds):
        assert present[-1] is present[0]
    assert present[-1] is present[0]
    assert present[0].follows == set(range(len(calls)))
    assert ("score" not in dict(calls)["mean"]) == bool(seconds)


def test_streams_that_change_a_result_are_given_up_loudly(
    tiny, tmp_path, present, monkeypatch, caplog
):
    pipeline, real = with_streams(tmp_path, tiny[1]), EagerRuntime._call

    def racing(runtime, step):
        real(runtime, step)
        if present[-1] is not present[0] and "head" in step.graph.name:
            runtime.read(step.outputs[0]).zero_()

    monkeypatch.setattr(EagerRuntime, "_call", racing)
    pipeline.forms.finish_chores()
    assert "FALLING BACK to one stream" in caplog.text
    assert_same(pipeline.run(**request()), eager(everything(tmp_path), tiny[1]).run(**request()))
