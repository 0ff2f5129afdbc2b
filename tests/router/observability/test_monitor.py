"""What Ray's metrics and the log count, against what the clients were told."""

import json
import subprocess
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest

from volery.client import Client, VoleryError

from support.engines import ids
from support.processes import VOLERY
from support.servers import LocalCluster, eventually, idle


class Recorder:
    """In place of a metric of Ray's."""

    def __init__(self, seen, name, *_, **__):
        def record(value, tags=None):
            seen[" ".join([name.removeprefix("volery_"), *(tags or {}).values()])].append(value)

        self.inc = self.set = self.observe = record

    def set_default_tags(self, tags):
        return self


@pytest.fixture(scope="module")
def seen():
    return defaultdict(list)


@pytest.fixture(scope="module")
def cluster(tiny, seen):
    kind = partial(Recorder, seen)
    kinds = SimpleNamespace(Counter=kind, Gauge=kind, Histogram=kind)
    with LocalCluster(tiny[1], ray_metrics=kinds) as cluster:
        yield cluster


def test_tokens_hits_and_outcomes_are_counted_once(cluster, seen):
    monitor = cluster.service.monitor
    with Client(cluster.address) as client:
        options = {"max_tokens": 10, "ignore_eos": True, "logprobs": 1}
        replies = [client.generate(ids(40), n=n, **options) for n in (1, 3)]
        with pytest.raises(VoleryError):
            client.generate(ids(40), temperature=-1)
        for _ in range(2):
            cluster.run(monitor.count())
        assert sum(seen["generation_tokens 0"]) == 40
        assert sum(seen["prompt_tokens"]) == 80
        assert sum(seen["prefix_cache_hits"]) == replies[1].cached_tokens > 0
        assert sum(seen["request_success length"]) == 4
        assert sum(seen["request_failure invalid"]) == 1
        assert len(seen["inter_token_latency_seconds"]) == 18
        names = "request_queue_time", "time_to_first_token", "e2e_request_latency"
        for queued, first, whole in zip(*(seen[f"{x}_seconds"] for x in names), strict=True):
            assert 0 < queued < first < whole
        firsts = [round(x, 4) for x in seen["time_to_first_token_seconds"]]
        assert [x["first_token_s"] for x in cluster.log_lines] == firsts
        assert eventually(lambda: seen["num_requests_running 0"]) and 1 in seen["workers"]

        stream = client.stream([1], n=64, max_tokens=500, ignore_eos=True)
        next(stream)
        stream.close()
        eventually(lambda: idle(client))
        cluster.run(monitor.count())
        assert sum(seen["request_success abort"]) == 1

        with pytest.raises(VoleryError, match="NOT_FOUND"):
            client.run("unknown")
        cluster.run(monitor.count())
        assert sum(seen["request_failure invalid"]) == 2


def test_a_request_that_ends_by_itself_is_not_cancelled_too(cluster, monkeypatch):
    cancelled = []
    monkeypatch.setattr(cluster.engines[0], "cancel", cancelled.append)
    with Client(cluster.address) as client:
        for _ in range(3):
            client.generate([1], max_tokens=2)
    assert cancelled == []


def test_status_keeps_watching_through_a_restart_of_the_router(cluster):
    command = [VOLERY, "status", "--watch", "--json", "--address", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
        try:
            views = map(json.loads, watch.stdout)
            assert next(views)["model"] == "tiny"
            cluster.run(cluster.service.stop(0))
            assert None in views
            cluster.run(cluster.start_router())
            assert next(x for x in views if x and x["workers"])["workers"][0]["id"] == "w0"
        finally:
            watch.kill()
