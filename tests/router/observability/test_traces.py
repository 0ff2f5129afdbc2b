"""Traces, as a collector on loopback gets them."""

import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from secrets import token_hex

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from volery.client import Client
from volery.client.connection import open_channel
from volery.protos import volery_pb2 as pb
from volery.protos.api.errors import SetupError
from volery.protos.volery_pb2_grpc import VoleryStub
from volery.router.options import ApiOptions

from support.pipelines import everything, request
from support.servers import LocalCluster, eventually, paused

CALLERS_SPAN = "00f067aa0ba902b7"
SECRET = "a private prompt"


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports, self.headers = [], {}

    def Export(self, export, context):
        self.headers = dict(context.invocation_metadata())
        self.exports.append(export)
        return otlp.ExportTraceServiceResponse()

    def spans(self, trace_id):
        scopes = [z for x in list(self.exports) for y in x.resource_spans for z in y.scope_spans]
        return [x for scope in scopes for x in scope.spans if x.trace_id.hex() == trace_id]

    def trace(self, trace_id):
        """The request's span, which is sent last, and the others by their starts."""
        (whole,) = eventually(
            lambda: [x for x in self.spans(trace_id) if x.kind == x.SPAN_KIND_SERVER]
        )
        parts = [x for x in self.spans(trace_id) if x != whole]
        for x in parts:
            assert x.parent_span_id == whole.span_id
            assert whole.start_time_unix_nano <= x.start_time_unix_nano <= x.end_time_unix_nano
            assert x.end_time_unix_nano <= whole.end_time_unix_nano
        return whole, sorted(parts, key=lambda x: x.start_time_unix_nano)


def attributes(owner):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in owner.attributes}


def traceparent(trace_id, flags="01"):
    return f"00-{trace_id}-{CALLERS_SPAN}-{flags}"


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        patch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "team=search")
        yield


@pytest.fixture(scope="module")
def collector():
    server, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


def traced(folder, endpoint, **settings):
    return LocalCluster(folder, api_options={"otlp_traces_endpoint": endpoint}, **settings)


@pytest.fixture(scope="module")
def cluster(tiny, collector, tmp_path_factory):
    file = everything(tmp_path_factory.mktemp("everything"))
    with traced(tiny[1], collector.endpoint, pipelines=[file]) as cluster:
        yield cluster


def complete(cluster, headers=None, **body):
    body = {"model": "tiny", "prompt": SECRET, "max_tokens": 3, "ignore_eos": True} | body
    return cluster.post("/v1/completions", body, headers)


def test_a_request_that_moves_between_workers_is_one_trace(tiny, collector):
    trace_id, params = token_hex(16), {"max_tokens": 30, "ignore_eos": True}
    context = ("traceparent", traceparent(trace_id)), ("tracestate", "shop=7")
    with (
        traced(tiny[1], collector.endpoint) as cluster,
        open_channel(cluster.address) as channel,
        paused(cluster, after=3),
    ):
        asked = pb.GenerateRequest(text=SECRET, params=params)
        stream = VoleryStub(channel).GenerateStream(asked, metadata=context)
        next(stream)
        cluster.add_worker()
        cluster.kill(0)
        *_, last = stream
    whole, parts = collector.trace(trace_id)  # a router that stops sends what it has
    assert (whole.name, whole.trace_state) == ("text_completion tiny", "shop=7")
    assert whole.parent_span_id.hex() == CALLERS_SPAN
    assert attributes(whole)["gen_ai.usage.input_tokens"] == last.prompt_tokens
    assert attributes(whole)["gen_ai.usage.output_tokens"] == 30
    assert [(x.name, attributes(x).get("volery.worker")) for x in parts] == [
        *((name, None) for name in ("tokenise", "queue")),
        *((name, "w0") for name in ("queue", "prefill", "decode", "move")),
        *((name, "w1") for name in ("queue", "prefill", "decode")),
    ]
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(parts))
    assert not any(SECRET.encode() in x.SerializeToString() for x in collector.exports)
    assert attributes(collector.exports[-1].resource_spans[0].resource)["service.name"] == "volery"
    assert collector.headers["team"] == "search"


def test_the_callers_header_decides_whether_a_request_is_traced(cluster, collector):
    unsampled, sampled = token_hex(16), token_hex(16)
    complete(cluster, {"traceparent": traceparent(unsampled, "00")})
    _, reply = complete(cluster, {"traceparent": traceparent(sampled)})
    whole, _ = collector.trace(sampled)
    assert attributes(whole)["gen_ai.response.id"] == reply["id"]
    assert collector.spans(unsampled) == []


@pytest.mark.parametrize("headers", [{}, {"traceparent": "00-nonsense", "tracestate": "=,="}])
def test_with_no_sound_header_the_log_leads_to_a_new_trace(cluster, collector, headers):
    _, reply = complete(cluster, headers)
    (line,) = eventually(lambda: [x for x in cluster.log_lines if x["request_id"] == reply["id"]])
    whole, parts = collector.trace(line["trace_id"])
    assert not whole.parent_span_id
    assert parts[-1].name == "decode"


def test_a_refusal_is_an_error_with_its_kind(cluster, collector):
    headers = {"traceparent": traceparent(trace_id := token_hex(16))}
    assert complete(cluster, headers, prompt="long " * 9999)[0] == 400
    whole, parts = collector.trace(trace_id)
    assert whole.status.code == whole.status.STATUS_CODE_ERROR
    assert (attributes(whole)["error.type"], parts) == ("invalid", [])


def test_a_pipelines_nodes_have_their_own_times_in_the_order_that_they_ran(cluster, collector):
    with Client(cluster.address) as client:
        timings = client.run("everything", **request()).timings
    (line,) = eventually(lambda: [x for x in cluster.log_lines if "pipeline" in x])
    whole, parts = collector.trace(line["trace_id"])
    assert whole.name == "pipeline everything"
    assert [x.name for x in parts[:2]] == ["queue", "run"]
    nodes = {x.name.removeprefix("node "): x for x in parts[2:]}
    seconds = {k: (x.end_time_unix_nano - x.start_time_unix_nano) / 1e9 for k, x in nodes.items()}
    assert seconds == pytest.approx(timings, abs=1e-6)
    ends = [nodes[x].end_time_unix_nano for x in ("ask", "held", "found", "again", "second")]
    assert ends == sorted(ends)


def test_spans_go_over_http_if_the_environment_says_so(tiny, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    collector, paths, trace_id = Collector(), set(), token_hex(16)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            paths.add(self.path)
            collector.exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever).start()
        stack.callback(server.shutdown)
        cluster = stack.enter_context(traced(tiny[1], f"http://127.0.0.1:{server.server_port}"))
        complete(cluster, {"traceparent": traceparent(trace_id)})
        assert collector.trace(trace_id)[1][-1].name == "decode"
    assert paths == {"/v1/traces"}


def test_requests_and_the_log_go_on_while_the_collector_is_dead(tiny, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "8")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        traced(tiny[1], f"127.0.0.1:{silent.getsockname()[1]}") as cluster,
    ):
        assert [complete(cluster)[0] for _ in range(5)] == [200] * 5
        eventually(lambda: len(cluster.log_lines) == 5)


@pytest.mark.parametrize(
    ("protocol", "endpoint", "blamed"),
    [
        ("grpc", "http://127.0.0.1:4318/v1/traces", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is grpc"),
        ("grpc", "udp://127.0.0.1:4317", "otlp_traces_endpoint must be grpc://"),
        ("http/protobuf", "grpc://127.0.0.1:4317", "otlp_traces_endpoint must be an http://"),
        ("http/json", "http://127.0.0.1:4318", "PROTOCOL must be grpc or http/protobuf"),
    ],
)
def test_an_endpoint_that_cannot_work_is_refused(monkeypatch, protocol, endpoint, blamed):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    with pytest.raises(SetupError, match=blamed):
        ApiOptions(otlp_traces_endpoint=endpoint)


def test_a_router_does_not_import_the_sdk_unasked():
    program = "import sys, volery.router.service; assert 'opentelemetry.sdk' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_background_request_is_marked(cluster, collector):
    for priority, mark in ((0, None), (1, True)):
        body = {"prompt": "a", "max_tokens": 1, "priority": priority}
        cluster.post("/v1/completions", body, {"traceparent": traceparent(name := token_hex(16))})
        assert attributes(collector.trace(name)[0]).get("volery.background") is mark
