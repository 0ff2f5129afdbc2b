"""/metrics, as prometheus_client's parser and a real Prometheus read it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from volery.client import Client

from support.engines import ids
from support.pipelines import write
from support.servers import LocalCluster, eventually, idle, paused
from support.tools import prometheus

TEN = {"max_tokens": 10, "ignore_eos": True}


class Page:
    def __init__(self, port):
        with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            self.text = reply.read().decode()
        self._samples = [x for y in text_string_to_metric_families(self.text) for x in y.samples]

    def series(self, name, **labels):
        named = (x for x in self._samples if x.name == f"vllm:{name}")
        return [x for x in named if labels.items() <= x.labels.items()]

    def total(self, name, **labels):
        found = self.series(name, **labels)
        assert found
        return sum(x.value for x in found)

    def by_router(self, name):
        return {x.labels["router"]: x.value for x in self.series(name)}


@pytest.fixture
def cluster(tiny, tmp_path):
    nodes = {"vector": {"kind": "embed", "prompt": "ask"}}
    nodes["ask"] = {"kind": "template", "text": "{query}", "max_tokens": 99}
    file = write(tmp_path, nodes, {"vector": "vector"}, {"query": "text"}, name="private")
    with LocalCluster(tiny[1], pipelines=[file]) as cluster:
        Page(cluster.service.http_port)  # from here on, the worker's own totals count
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        yield client


def client_of(router):
    return Client(f"127.0.0.1:{router.grpc_port}")


def test_it_counts_what_the_clients_were_told(cluster, client):
    replies = [client.generate(ids(40), n=n, **TEN) for n in (1, 3)]
    eventually(lambda: idle(client))
    page = Page(cluster.service.http_port)
    assert page.total("prompt_tokens_total", model_name="tiny", engine="0") == 80
    assert page.total("generation_tokens_total") == 40
    assert page.total("prefix_cache_hits_total") == replies[1].cached_tokens > 0
    assert page.total("request_success_total", finished_reason="length") == 4
    assert page.total("request_success_total", finished_reason="stop") == 0
    assert [page.total("request_prompt_tokens_bucket", le=x) for x in ("20.0", "50.0")] == [0, 2]
    assert page.total("request_generation_tokens_bucket", le="10.0") == 4
    assert page.total("request_max_num_generation_tokens_sum") == 20
    assert page.total("request_params_n_sum") == 4
    assert page.total("iteration_tokens_total_count") >= 20
    assert page.total("iteration_tokens_total_sum") >= 40 + 4 * 9
    queue, prefill, decode, each = (
        page.total(f"request_{x}_seconds_sum")
        for x in ("queue_time", "prefill_time", "decode_time", "time_per_output_token")
    )
    first = page.total("time_to_first_token_seconds_sum")
    assert 0 < prefill < queue + prefill < first
    assert first + decode <= page.total("e2e_request_latency_seconds_sum") + 1e-9
    assert each == pytest.approx(decode / 9)
    (worker,), (pool,) = client.status().workers, page.series("cache_config_info")
    assert int(pool.labels["num_gpu_blocks"]) == worker.kv_blocks_total


def test_a_pipelines_run_counts_as_a_request_and_is_not_named(cluster, client):
    result = client.run("private", query="seven b")
    page = Page(cluster.service.http_port)
    assert page.total("prompt_tokens_total") == result.tokens > 0
    assert page.total("request_success_total") == 1
    assert page.total("e2e_request_latency_seconds_count") == 1
    assert "private" not in page.text


def test_it_needs_no_key_where_all_else_does(tiny):
    with LocalCluster(tiny[1], workers=0, router={"require_keys": True}) as cluster:
        assert cluster.post("/v1/models", method="GET")[0] == 401
        assert Page(cluster.service.http_port).total("num_requests_waiting") == 0


def test_a_request_that_waits_for_a_first_worker_shows(tiny):
    with LocalCluster(tiny[1], workers=0) as cluster, Client(cluster.address) as client:
        with ThreadPoolExecutor(1) as threads:
            threads.submit(client.generate, [1], **TEN)
            eventually(lambda: Page(cluster.service.http_port).total("num_requests_waiting") == 1)
            cluster.add_worker()
        assert Page(cluster.service.http_port).total("num_requests_waiting") == 0


def test_routers_behind_one_port_give_the_same_counters_whichever_answers(cluster, client):
    port = cluster.service.http_port
    beside, apart = cluster.add_router(http_port=port), cluster.add_router()
    eventually(lambda: len(beside.peers.everyone) == 3)
    first, second, third = (x.peers.endpoint.id for x in (cluster.service, beside, apart))
    with client_of(beside) as other:
        for count in range(1, 13):  # each scrape is a new connection, to either router
            client.generate(ids(3), max_tokens=1)
            other.generate(ids(5), max_tokens=1)
            eventually(lambda: not beside.models.open_requests().total())
            tokens = Page(port).by_router("prompt_tokens_total")
            assert tokens == {first: 3 * count, second: 5 * count}
    assert Page(apart.http_port).by_router("prompt_tokens_total") == {third: 0}
    cluster.stop_router(beside)
    assert Page(port).by_router("prompt_tokens_total") == {first: 36}


def test_the_gauges_of_all_addresses_add_up_to_the_clusters(cluster, client):
    ports = cluster.service.http_port, cluster.add_router().http_port

    def each(name):
        return [x.value for port in ports for x in Page(port).series(name)]

    with paused(cluster, after=6), contextlib.closing(client.stream(ids(40), n=3, **TEN)) as stream:
        next(stream)
        eventually(lambda: each("num_requests_running") == [1.5, 1.5])

        def share_in_use():
            (worker,) = client.status().workers
            return worker.kv_blocks_in_use / worker.kv_blocks_total

        eventually(lambda: each("kv_cache_usage_perc") == [share_in_use()] * 2)
        assert share_in_use() > 0


def test_prometheus_answers_the_kinds_of_query_that_vllms_dashboards_make(
    cluster, client, tmp_path
):
    times = "e2e_request_latency", "time_to_first_token", "inter_token_latency"
    phases = "queue_time", "prefill_time", "decode_time", "time_per_output_token"
    lengths = "prompt_tokens", "generation_tokens", "max_num_generation_tokens"
    histograms = [f"{x}_seconds" for x in (*times, *(f"request_{x}" for x in phases))]
    histograms += [f"request_{x}" for x in lengths]

    def rate(name):
        return f'rate(vllm:{name}{{model_name="tiny"}}[1m])'

    queries = [
        *(f"histogram_quantile(0.9, sum by (le) ({rate(f'{x}_bucket')}))" for x in histograms),
        *(f"{rate(f'{x}_sum')} / {rate(f'{x}_count')}" for x in histograms),
        *map(rate, ("generation_tokens_total", "iteration_tokens_total_count")),
        f"sum({rate('prompt_tokens_total')}) / sum({rate('request_success_total')})",
        "count(vllm:num_requests_running + vllm:num_requests_waiting + vllm:kv_cache_usage_perc)",
    ]
    with prometheus(tmp_path, f"{cluster.url}/metrics", "", {}) as api:
        client.generate(ids(40), **TEN)

        def is_answered(query):
            return any(float(x["value"][1]) > 0 for x in api("query", query=query)["result"])

        eventually(lambda: is_answered(rate("request_success_total")))
        assert [x for x in queries if not is_answered(x)] == []
