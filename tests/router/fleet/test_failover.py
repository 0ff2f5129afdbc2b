"""Workers that die, hang, crash and drain under real gRPC streams."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from volery.client import Client, VoleryError
from volery.router.fleet import failover
from volery.workers import Pipeline

from support.chats import TAGGED, chat_tokenizer
from support.engines import ids
from support.models import save
from support.pipelines import assert_same, everything, request
from support.servers import LocalCluster, eventually, idle

LONG = {"max_tokens": 60, "ignore_eos": True}
POISON = [6, 6, 6]


@pytest.fixture
def start(tiny):
    with contextlib.ExitStack() as stack:

        def start(workers=2, folder=tiny[1], **settings):
            cluster = stack.enter_context(LocalCluster(folder, workers, **settings))
            return cluster, stack.enter_context(Client(cluster.address, retry_s=0))

        yield start


class Brake:
    """Holds each engine after so many steps of work, until the test is over."""

    def __init__(self, engines, steps):
        self.held, self.released = threading.Event(), threading.Event()
        for engine in engines:
            engine.step = self._braked(engine, engine.step, iter(range(steps)))

    def _braked(self, engine, step, left):
        def braked():
            if engine.busy and next(left, None) is None:
                self.held.set()
                self.released.wait(60)
            return step()

        return braked

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.released.set()


def joined(pieces):
    choices = {}
    for x in pieces:
        parts = (
            x.text,
            x.reasoning,
            x.token_ids,
            [e.token_id for e in x.logprobs],
            x.finish_reason or "",
        )
        before = choices.get(x.index, [type(part)() for part in parts])
        choices[x.index] = [a + b for a, b in zip(before, parts, strict=True)]
    return choices


def through_a_kill(cluster, client, call, steps):
    """The pieces of a stream whose only worker is killed after so many steps."""
    with Brake(cluster.engines[-1:], steps) as brake, ThreadPoolExecutor(1) as threads:
        pieces = threads.submit(lambda: list(call()))
        assert brake.held.wait(30)
        cluster.add_worker()
        cluster.kill(-2)
        return pieces.result()


@pytest.mark.parametrize(
    "options",
    [
        LONG | {"temperature": 0, "repetition_penalty": 1.5, "prompt_logprobs": 1},
        LONG
        | {"seed": 3, "n": 6, "frequency_penalty": 2, "logprobs": 1, "stop": list("abcdefghijkl")},
        {"seed": 1, "regex": "(é🦉|好x){9}", "max_tokens": 99, "stop": "好x好x好x好x"},
    ],
)
def test_a_stream_goes_on_from_its_last_token(start, options):
    cluster, client = start(1)
    whole = list(client.stream(ids(9), **options))
    for steps in (0, 9):
        pieces = through_a_kill(cluster, client, lambda: client.stream(ids(9), **options), steps)
        assert joined(pieces) == joined(whole)
        assert sum(len(x.prompt_logprobs) for x in pieces) == len(whole[0].prompt_logprobs)
        assert pieces[-1].worker == f"w{len(cluster.workers) - 1}"
    eventually(lambda: idle(client))
    assert (client.status().moves, client.status().open_requests) == (2, 0)


def test_a_move_inside_a_reasoning_block(start, tiny, tmp_path):
    save(tiny[0], tmp_path)
    chat_tokenizer(TAGGED).save_pretrained(tmp_path)
    cluster, client = start(1, tmp_path)
    options = {"seed": 0, "max_tokens": 30, "logit_bias": {ord("<"): 100}, "choice": ["no"]}

    def call():
        return client.stream_chat([{"role": "user", "content": "hi"}], **options)

    whole = joined(call())
    assert whole[0][1]
    assert joined(through_a_kill(cluster, client, call, 4)) == whole


def test_a_pipeline_request_is_retried(start, tmp_path, monkeypatch):
    cluster, client = start(pipelines=[everything(tmp_path)])
    expected, prepare, doomed = (
        dict(client.run("everything", **request())),
        Pipeline.prepare,
        [0, 1],
    )

    def fatal(pipeline, run_id, inputs):
        if len(doomed) == 2:
            owner = next(i for i in doomed if cluster.fleet.links[i].view.num_in_flight)
            doomed.remove(owner)
            cluster.kill(int(cluster.fleet.links[owner].id[1:]))
        return prepare(pipeline, run_id, inputs)

    monkeypatch.setattr(Pipeline, "prepare", fatal)
    assert_same(dict(client.run("everything", **request())), expected)
    assert client.status().moves == 1


def test_with_no_worker_left_requests_wait_for_the_next(start):
    cluster, client = start(1, max_step_tokens=8)
    expected = client.generate(ids(40), temperature=0, **LONG).token_ids
    with Brake(cluster.engines, 0), ThreadPoolExecutor(5) as threads:
        ask = client.generate
        calls = [threads.submit(ask, ids(40), temperature=0, cache_salt=x, **LONG) for x in "abcd"]
        eventually(lambda: client.status().workers[0].queued == 3)
        cluster.kill(0)
        eventually(lambda: not client.status().workers)
        calls.append(threads.submit(ask, ids(40), temperature=0, **LONG))
        eventually(lambda: client.status().open_requests == 5)
        cluster.add_worker()
        assert [call.result().token_ids for call in calls] == [expected] * 5


@pytest.mark.parametrize("fault", ["silence", "stall"])
def test_a_worker_that_hangs_is_left(start, fault):
    cluster, client = start(
        1, router={"heartbeat_limit_s": 2}, stall_limit_s=1 if fault == "stall" else 99
    )
    expected = client.generate([1], temperature=0, **LONG).token_ids
    with Brake(cluster.engines, 5) as brake, ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.generate, [1], temperature=0, **LONG)
        assert brake.held.wait(30)
        if fault == "silence":
            cluster.workers[0]._relay = lambda *_: None
            object.__setattr__(cluster.workers[0]._replica, "describe", lambda: None)
            cluster.endpoints[0] = None
        eventually(lambda: not client.status().workers)
        assert cluster.workers[0].healthy == (fault == "silence")
        cluster.add_worker()
        assert call.result().token_ids == expected


def test_a_node_that_is_lost_counts_once_against_its_requests(start):
    """Its links time out one by one, so a request may move to a worker that has already gone."""
    cluster, client = start(1, router={"max_moves": 1, "heartbeat_limit_s": 99})
    expected = client.generate([1], temperature=0, **LONG).token_ids
    with Brake(cluster.engines, 5) as brake, ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.generate, [1], temperature=0, **LONG)
        assert brake.held.wait(30)
        cluster.add_worker()
        cluster.workers[1]._relay = lambda *_: None
        eventually(lambda: cluster.fleet.links[1].overdue)
        cluster.kill(0)
        eventually(lambda: client.status().moves == 1)
        cluster.kill(1)
        cluster.add_worker()
        assert (call.result().token_ids, call.result().worker) == (expected, "w2")


def poisoned(cluster, number, outright):
    """The worker dies on POISON: its engine raises, or its process is gone without a word."""
    engine = cluster.engines[number]
    add = engine.add

    def fatal(request, matcher=None):
        if list(request.prompt_ids) != POISON:
            return add(request, matcher)
        return cluster.kill(number) if outright else 1 / 0

    engine.add = fatal


@pytest.mark.parametrize("outright", [False, True])
def test_a_request_that_kills_workers_fails_is_barred_and_spares_the_last(
    start, outright, monkeypatch
):
    cluster, client = start(0)

    def replace():
        cluster.add_worker(before_start=lambda number: poisoned(cluster, number, outright))

    for _ in range(2 + outright):  # one that kills outright cannot be told from bad luck at first
        replace()
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(client.generate, POISON)
        while not call.done():
            eventually(lambda: len(cluster.fleet.links) == 1)
            assert client.generate([1], max_tokens=1).token_ids
            time.sleep(0.2)
            assert len(cluster.fleet.links) == 1
            if not call.done():
                replace()
    assert str(call.exception()).startswith("INTERNAL: 3 worker(s) died")
    with pytest.raises(VoleryError, match=r"INVALID_ARGUMENT: request: .* refused for \d+ s"):
        client.generate(POISON, seed=1)
    assert (len(cluster.workers), len(cluster.fleet.links)) == (4, 1)

    later = time.monotonic() + failover.REMEMBERED_S
    monkeypatch.setattr(failover, "time", type("Clock", (), {"monotonic": lambda: later}))
    del cluster.engines[int(cluster.fleet.links[0].id[1:])].add
    assert client.generate(POISON, max_tokens=1).token_ids


def test_the_retry_of_a_request_that_crashed_a_worker_spares_the_last_too(start):
    cluster, client = start(2)
    for number in range(2):
        poisoned(cluster, number, outright=False)
    for _ in range(2):
        with pytest.raises(VoleryError, match="DEADLINE"):
            client.generate(POISON, timeout=1.5)
    assert sum(worker.healthy for worker in cluster.workers) == 1


def test_a_request_that_returns_to_its_worker_gets_no_token_twice(start):
    cluster, client = start(1)
    expected = client.generate([1], temperature=0, **LONG).token_ids
    with ThreadPoolExecutor(1) as threads:
        with Brake(cluster.engines, 5) as brake:
            call = threads.submit(client.generate, [1], temperature=0, **LONG)
            assert brake.held.wait(30)
            cluster._loop.call_soon_threadsafe(cluster.fleet.links[0].close)
            eventually(lambda: client.status().moves and cluster.workers[0].connections.open_calls)
        assert call.result().token_ids == expected


@pytest.mark.parametrize(("drain_s", "moves"), [(60, 0), (0, 1)])
def test_a_draining_worker_gets_no_new_work_and_its_stream_finishes_or_moves(start, drain_s, moves):
    cluster, client = start(1, router={"max_moves": 0})
    expected = client.generate(ids(40), temperature=0, **LONG).token_ids
    with ThreadPoolExecutor(2) as threads:
        with Brake(cluster.engines, 5) as brake:
            call = threads.submit(client.generate, ids(40), temperature=0, **LONG)
            assert brake.held.wait(30)
            cluster.add_worker()
            stopping = threads.submit(cluster.run, cluster.workers[0].stop(drain_s))
            eventually(lambda: call.done() or client.status().workers[0].draining)
            assert client.generate(ids(40), max_tokens=1).worker == "w1"
            eventually(lambda: client.status().moves == moves)
        assert (call.result().token_ids, call.result().worker) == (expected, f"w{moves}")
        stopping.result()


def test_a_new_router_takes_over_the_ports_while_the_old_one_drains(start):
    cluster, client = start(1)
    old = cluster.service
    with ThreadPoolExecutor(3) as threads:
        with Brake(cluster.engines, 5):
            calls = [threads.submit(client.generate, [1], **LONG)]
            calls.append(threads.submit(cluster.post, "/v1/completions", {"prompt": [1]} | LONG))
            eventually(lambda: old.models.find().open.total == 2)
            cluster.run(cluster.start_router())
            stopping = threads.submit(cluster.run, old.stop(60))
            eventually(lambda: cluster.fleet.links)
        assert (len(calls[0].result().token_ids), calls[1].result()[0]) == (60, 200)
        stopping.result()
    assert Client(cluster.address).generate([1], max_tokens=1).token_ids


def test_the_client_tries_again_unless_it_is_told_not_to(start):
    cluster, _ = start(1)
    client = Client(cluster.address)
    with ThreadPoolExecutor(1) as threads:
        with Brake(cluster.engines, 5):
            next(stream := Client(cluster.address, retry_s=0).stream(ids(41), **LONG))
            call = threads.submit(client.generate, ids(41), **LONG)
            eventually(lambda: client.status().open_requests == 2)
            cluster.restart_router()
            with pytest.raises(VoleryError, match="UNAVAILABLE"):
                list(stream)
        assert (len(call.result().token_ids), call.result().cached_tokens) == (60, 40)
    eventually(lambda: idle(client))
