"""OpenTelemetry traces. This module is imported only if they are on.

A request's spans are made after it has ended, from its record, which holds no text of a prompt or
a reply. The SDK sends them from a thread of its own, and drops what its queue cannot hold.
"""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from volery.router.fleet.attempt import Attempt
from volery.router.options import otlp_protocol
from volery.router.record import RequestRecord

_QUEUED_SPANS = 16_384  # a second's requests come at once, which would overflow the SDK's default
_FLUSH_S = 3.0


class _Phase(NamedTuple):
    name: str
    start: float
    end: float
    attributes: Mapping[str, str] = {}


class Traces:
    def __init__(self, endpoint: str, router_id: str) -> None:
        """The SDK reads its sampler, headers and certificates from the OTEL_ variables."""
        about = Resource.create({"service.instance.id": router_id})
        if str(about.attributes["service.name"]).startswith("unknown_service"):
            about = about.merge(Resource({"service.name": "volery"}))
        self._provider = TracerProvider(resource=about, shutdown_on_exit=False)
        most = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _QUEUED_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint), most))
        self._tracer = self._provider.get_tracer("volery", version("volery"))

    def add(self, record: RequestRecord, outcome: str) -> str:
        """Returns the trace's id."""
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def ns(moment: float) -> int:
            return epoch_ns + int(moment * 1e9)

        headers = {"traceparent": record.traceparent, "tracestate": record.tracestate}
        request = self._tracer.start_span(
            f"{record.operation} {record.pipeline or record.asked_model}",
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            _attributes(record, outcome),
            start_time=ns(record.began),
        )
        if request.is_recording():
            parent = set_span_in_context(request)
            for name, start, end, attributes in _phases(record):
                end = record.until(end)
                span = self._tracer.start_span(
                    name, parent, attributes=attributes, start_time=ns(min(start, end))
                )
                span.end(ns(end))
            if outcome not in ("ok", "abort"):  # an error's message may quote the request
                request.set_attribute("error.type", outcome)
                request.set_status(StatusCode.ERROR)
        request.end(ns(record.ended))
        return format_trace_id(request.get_span_context().trace_id)

    def close(self) -> None:
        """Sends what is left, but does not wait long for a collector that is dead."""
        (closing := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
        closing.join(_FLUSH_S)


def _exporter(endpoint: str) -> SpanExporter:
    if otlp_protocol() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=True)  # https:// overrides that
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    has_path = urlsplit(endpoint).path.strip("/")
    return over_http.OTLPSpanExporter(endpoint if has_path else f"{endpoint.rstrip('/')}/v1/traces")


def _attributes(record: RequestRecord, outcome: str) -> dict[str, Any]:
    """By the semantic conventions for generative AI, where those have a name."""
    found: dict[str, Any] = {
        "gen_ai.operation.name": record.operation,
        "gen_ai.provider.name": "volery",
        "gen_ai.request.model": record.asked_model,
        "gen_ai.response.model": record.model,
        "gen_ai.response.id": record.label or record.id,
        "gen_ai.response.finish_reasons": record.finish_reasons or None,
        "volery.outcome": outcome,
        "volery.tenant": record.tenant or None,
        "volery.background": record.background or None,
        "volery.pipeline": record.pipeline or None,
    }
    if asked := record.asked:
        found |= {
            "gen_ai.request.choice.count": asked.n,
            "gen_ai.request.max_tokens": asked.max_tokens,
            "gen_ai.request.temperature": asked.temperature,
            "gen_ai.request.top_p": asked.top_p,
        }
    if used := record.used:
        found |= {
            "gen_ai.usage.input_tokens": used.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": used.cached_tokens,
            "gen_ai.usage.output_tokens": used.output_tokens,
        }
    return {name: x for name, x in found.items() if x is not None}


def _phases(record: RequestRecord) -> Iterator[_Phase]:
    """One that ends at 0 lasted until the request ended."""
    if not record.queued_at:
        return
    if not record.pipeline:  # whose worker tokenises
        yield _Phase("tokenise", record.began, record.queued_at)
    attempts = record.attempts
    sent = [*(x.sent_at for x in attempts), 0]
    yield _Phase("queue", record.queued_at, sent[0])
    for attempt, next_sent in zip(attempts, sent[1:], strict=True):
        at = {"volery.worker": attempt.worker}
        phases = _run(attempt, record.timings) if record.pipeline else _generation(attempt)
        yield from (x._replace(attributes=at) for x in phases)
        if attempt.lost:
            yield _Phase("move", attempt.ended_at, next_sent, at)


def _generation(attempt: Attempt) -> Iterator[_Phase]:
    started_at = attempt.sent_at + attempt.waited_s
    if attempt.first_token_at:
        yield _Phase("queue", attempt.sent_at, started_at)
    yield _Phase("prefill", started_at, attempt.first_token_at or attempt.ended_at)
    if attempt.first_token_at:
        yield _Phase("decode", attempt.first_token_at, attempt.ended_at)


def _run(attempt: Attempt, timings: Mapping[str, float] | None) -> Iterator[_Phase]:
    yield _Phase("run", attempt.sent_at, attempt.ended_at)
    if timings and attempt.node_ends:
        for node, end in attempt.node_ends.items():
            yield _Phase(f"node {node}", max(end - timings[node], attempt.sent_at), end)
