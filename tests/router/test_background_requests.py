"""Background requests over HTTP, through a real router and workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import LocalCluster, eventually, paused

BODY = {"prompt": "hi", "max_tokens": 12, "ignore_eos": True, "seed": 3, "temperature": 1}


@pytest.fixture
def cluster(tiny):
    with LocalCluster(tiny[1], router={"max_queue": 1}, max_running=4) as cluster:
        yield cluster


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


def complete(cluster, **fields):
    status, reply = cluster.post("/v1/completions", BODY | fields)
    return [x["text"] for x in reply["choices"]] if status == 200 else status


def test_choices_that_give_way_end_as_they_would_alone(cluster, threads):
    alone, (engine,) = complete(cluster, n=4), cluster.engines
    with paused(cluster, after=8) as given:
        row = threads.submit(complete, cluster, n=4, priority=1)
        eventually(lambda: len(given) >= 8)  # or a last step could still let the other in
        assert engine.scheduler.num_running == 4
        other = threads.submit(complete, cluster, n=4)
        eventually(lambda: len(engine.scheduler.queue) == 4)
    assert row.result() == other.result() == alone
    assert engine.usage().preemptions == 0


def test_it_goes_on_in_the_background_when_its_worker_is_lost(cluster, threads):
    alone = complete(cluster, n=2)
    with paused(cluster, after=8) as given:
        row = threads.submit(complete, cluster, n=2, priority=1)
        eventually(lambda: len(given) >= 8)
        cluster.add_worker()
        scheduler, moved = cluster.engines[1].scheduler, []
        scheduler.add = lambda x, add=scheduler.add: moved.append(x) or add(x)
        cluster.kill(0)
        assert row.result() == alone
    assert [x.precedence.background for x in moved] == [True, True]


def test_it_has_a_queue_of_its_own_and_is_in_no_metric_that_alerts(cluster, threads):
    (view,), monitor = cluster.fleet.dispatcher.workers, cluster.service.monitor
    metrics, failures = monitor.metrics_of("tiny"), []
    metrics.failures.inc = lambda _, tags: failures.append(tags["reason"])
    with cluster.holding_rounds():
        calls = []
        for priority in (0, 1):
            calls.append(threads.submit(complete, cluster, priority=priority))
            eventually(lambda: view.num_queued == len(calls))
            assert complete(cluster, priority=priority) == 429
    assert calls[0].result() == calls[1].result()
    eventually(lambda: cluster.run(monitor.count()) or len(cluster.log_lines) == 2)
    assert failures == ["overloaded", "deferred"]
    assert sorted(x.get("background", False) for x in cluster.log_lines) == [False, True]
    counts = {x.name: sum(x.value[:-1]) for x in metrics.of_vllm if x.name.endswith("_seconds")}
    del counts["inter_token_latency_seconds"]
    assert (len(counts), set(counts.values())) == (7, {1})
    assert sum(metrics.prompt_length.value[:-1]) == 2


def test_a_router_that_stops_answers_its_open_requests_with_503(cluster, threads):
    (view,) = cluster.fleet.dispatcher.workers
    with paused(cluster):
        call = threads.submit(cluster.post, "/v1/completions", BODY)
        eventually(lambda: view.num_in_flight)
        cluster.restart_router()
        status, reply = call.result()
    assert (status, reply["error"]["message"]) == (503, "the router is stopping")
