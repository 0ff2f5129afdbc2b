"""How a worker's engine and pipelines take turns. The order of reports is the only clock."""

import math
import threading
from dataclasses import replace
from queue import SimpleQueue

import pytest

from volery.protos.api.request import Request
from volery.protos.wire.frames import Work
from volery.workers.pipelines.queue import PipelineQueue
from volery.workers.pipelines.runner import StageRunner
from volery.workers.serving import loop
from volery.workers.serving.loop import WorkerLoop
from volery.workers.serving.replica import Replica

from support.engines import greedy, load
from support.pipelines import eager, everything, request


@pytest.fixture
def worker(tiny, tmp_path):
    """A loop that waits at each report until the test has taken it."""
    engine, pipeline = load(tiny[1]), eager(everything(tmp_path), tiny[1])
    steps, taken, ending = SimpleQueue(), threading.Semaphore(0), threading.Event()

    def report(step):
        steps.put(step)
        while not taken.acquire(timeout=0.01) and not ending.is_set():
            pass

    def reports():
        while True:
            yield steps.get(timeout=60)
            taken.release()

    replica = Replica(engine.runner.decoder, engine, 512, {"everything": pipeline})
    running = WorkerLoop(lambda: replica, report)
    running.submit(Work([Request("stream", [1], greedy(500))]))
    yield running, pipeline, reports()
    running.stop()
    ending.set()
    running.ended.result(60)


def test_waiting_requests_share_a_run_that_starts_after_the_current_step(worker, monkeypatch):
    running, pipeline, reports = worker
    monkeypatch.setattr(loop, "MIN_TURN_S", 60)
    assert next(reports).outputs
    next(reports)
    for name in "abc":
        running.submit(pipeline.prepare(name, request()))
    running.submit(Work(cancelled=["b"]))
    step = next(reports)
    assert ([reply.id for reply in step.replies], step.outputs) == (["a", "c"], [])


def test_under_endless_work_of_both_kinds_neither_starves(worker, monkeypatch):
    running, pipeline, reports = worker
    monkeypatch.setattr(loop, "MIN_TURN_S", 0)  # so a run is many turns long, as a large one is
    next(reports)
    for number in range(40):
        running.submit(pipeline.prepare(str(number), request()))
    turns = ""
    while "R" not in turns:
        step = next(reports)
        turns += "R" if step.replies else "t" if step.outputs else "p"
    assert "tp" in turns[3:], "tokens flow while a run is under way"
    assert "tt" not in turns[1:]


def test_a_run_that_raises_fails_its_requests_and_nothing_else(worker, monkeypatch):
    running, pipeline, reports = worker
    broken = pipeline.prepare("broken", request())
    broken.notes.clear()
    monkeypatch.setattr(pipeline, "first_batch", lambda jobs: jobs[:1])
    running.submit(broken)
    running.submit(pipeline.prepare("sound", request()))
    replies = (reply for step in reports for reply in step.replies)
    assert "the pipeline failed" in next(replies).error
    assert len(next(replies).unwrap()[0]["items"]) == 3


def test_a_failure_that_has_spoilt_the_device_is_not_survived(tiny, tmp_path, monkeypatch):
    def spoilt(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("volery.workers.pipelines.queue.check_usable", spoilt)
    pipeline = eager(everything(tmp_path), tiny[1])
    (broken := pipeline.prepare("broken", request())).notes.clear()
    loop = WorkerLoop(lambda: Replica(None, None, 1, {"everything": pipeline}), list)
    loop.submit(broken)
    assert loop.ended.result(60) is None  # which the server reports as a crash


@pytest.mark.parametrize(("ordered", "runs"), [(False, ["02", "1"]), (True, ["0", "1", "2"])])
def test_packing_does_not_pass_over_a_request_whose_round_had_bids(tiny, tmp_path, ordered, runs):
    pipelines = {name: eager(everything(tmp_path), tiny[1]) for name in "ab"}
    queue = PipelineQueue(pipelines)
    for name, pipeline in pipelines.items():
        pipeline.spec = replace(pipeline.spec, name=name)
    for number, name in enumerate("aba"):
        queue.add(replace(pipelines[name].prepare(str(number), request()), ordered=ordered))
    assert ["".join(job.id for job in queue.advance(60)) for _ in runs] == runs


def test_with_no_engine_a_long_run_shows_progress_and_can_be_cancelled(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "MIN_TURN_S", 0)
    pipeline, turns = eager(everything(tmp_path), tiny[1]), SimpleQueue()

    def report(step):
        turns.put((running.turn_began, step.load.pipeline_requests, step.replies))
        if turns.qsize() == 5:
            running.submit(Work(cancelled=["long"]))
            reported.set()

    reported = threading.Event()
    running = WorkerLoop(lambda: Replica(None, None, 1, {"everything": pipeline}), report)
    running.submit(pipeline.prepare("long", request()))
    assert reported.wait(20)
    began, counts, replies = zip(*(turns.get(timeout=60) for _ in range(6)), strict=True)
    running.stop()
    assert len(set(began)) == 6, "the stall limit counts from the start of each"
    assert (counts, any(replies)) == ((1, 1, 1, 1, 1, 0), False)


def test_a_short_run_on_a_gpu_of_its_own_gets_no_deadline(tiny, tmp_path, monkeypatch):
    pipeline, advance, deadlines = eager(everything(tmp_path), tiny[1]), StageRunner.advance, set()

    def noting(runner, jobs, seconds):
        deadlines.add(seconds < math.inf)
        return advance(runner, jobs, seconds)

    monkeypatch.setattr(StageRunner, "advance", noting)
    for short_run, alone, expected in [
        (9999, True, {False}),
        (9999, False, {True}),
        (0, True, {True}),
    ]:
        pipeline.short_run, queue = short_run, PipelineQueue({"everything": pipeline}, alone)
        deadlines.clear()
        queue.add(pipeline.prepare("a", request()))
        while queue.busy:
            queue.advance(0)
        assert deadlines == expected


def test_a_cancelled_request_takes_no_part_in_its_batchs_later_runs(tiny, tmp_path):
    pipeline = eager(everything(tmp_path), tiny[1])
    queue, jobs = (
        PipelineQueue({"everything": pipeline}),
        [pipeline.prepare(x, request()) for x in "ab"],
    )
    for job in jobs:
        queue.add(job)
    queue.advance(0)
    queue.cancel("a")
    assert queue.advance(60) == jobs[1:]
    assert ["second" in job.seconds for job in jobs] == [False, True]
