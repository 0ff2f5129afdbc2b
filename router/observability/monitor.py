"""Turns what the router knows into metrics, log lines and traces, once a second.

A background request is meant to wait, so its times are in no histogram, and a full queue that
refuses it is no overload.
"""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar, get_args
from weakref import WeakKeyDictionary

from volery.protos.api import errors
from volery.protos.api.money import MICRO
from volery.protos.api.outputs import FinishReason
from volery.protos.wire.frames import SOURCES, Load
from volery.router.accounts.records import Usage
from volery.router.core import Router
from volery.router.fleet.link import WorkerLink
from volery.router.observability.instruments import Counter, Tags
from volery.router.observability.metrics import Metrics
from volery.router.record import RequestRecord
from volery.router.scheduling.ticket import Assignment, RoundResult

PERIOD_S = 1.0
_MOST_UNREPORTED = 65_536
_REPORTS_IN_A_TURN = 8  # of the event loop

T = TypeVar("T")
Log = logging.LoggerAdapter[Any]
Trace = Callable[[RequestRecord, str], str]  # it is given the outcome, and returns the trace's id

_REASONS: dict[type[BaseException], str] = {
    errors.InvalidRequest: "invalid",
    errors.NotFound: "invalid",
    errors.Unauthenticated: "unauthenticated",
    errors.OverCap: "capped",
    errors.Exhausted: "overloaded",
    errors.Unavailable: "unavailable",
    Exception: "failed",
    BaseException: "abort",  # its client hung up, or its deadline passed
}


class Monitor:
    def __init__(
        self, router: Router, ray_metrics: Any, log: Log | None, trace: Trace | None
    ) -> None:
        """`ray_metrics` is ray.util.metrics, or None where there is no Ray."""
        self._router, self._ray_metrics, self._log, self._trace = router, ray_metrics, log, trace
        self._metrics: dict[str, Metrics] = {}
        self._ended: deque[RequestRecord] = deque(maxlen=_MOST_UNREPORTED)
        self._totals: WeakKeyDictionary[object, dict[Hashable, int]] = WeakKeyDictionary()
        self._counting = asyncio.Lock()
        for model in router.models:
            self.metrics_of(model.name)
        router.on_end = self._ended.append

    @property
    def num_unreported(self) -> int:
        return len(self._ended)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            if self._ray_metrics:
                await self._set_gauges()
            await self.count()

    async def count(self) -> None:
        """Brings the counters and histograms, the log and the traces up to date."""
        peers = self._router.peers
        async with self._counting:
            speaks_for_workers = peers.everyone[0].endpoint == peers.endpoint
            for model in self._router.models:
                m = self.metrics_of(model.name)
                self._follow(m.moves, model, model.num_moves, {})
                count_worker = partial(self._count_worker, m, speaks_for_workers)
                await _drain(deque(model.links), count_worker)
                for link in list(model.links):
                    await _drain(link.token_gaps, m.inter_token.observe)
            await _drain(self._ended, self._count_request)
            counters = deque(x for m in self._metrics.values() for x in m.counters)
            await _drain(counters, Counter.flush)

    def metrics_of(self, model: str) -> Metrics:
        if model not in self._metrics:
            self._metrics[model] = m = Metrics(self._ray_metrics, model)
            for reason in {*_REASONS.values(), "deferred"} - {"abort"}:
                m.failures.inc(0, {"reason": reason})
            for reason in (*get_args(FinishReason), "abort"):
                m.successes.inc(0, {"finished_reason": reason})
        return self._metrics[model]

    def _growth(self, source: object, key: Hashable, total: int) -> int | None:
        """Since the source's total was last seen; None if it has not changed."""
        seen = self._totals.setdefault(source, {})
        before, seen[key] = seen.get(key), total
        return None if before == total else total - (before or 0)

    def _follow(
        self, counter: Counter, source: object, total: int, tags: Tags, counts: bool = True
    ) -> None:
        if (growth := self._growth(source, (counter, *tags.values()), total)) is not None:
            counter.inc(growth if counts else 0, tags)

    def _count_worker(self, m: Metrics, speaks_for_it: bool, link: WorkerLink) -> None:
        """Every router hears a worker's own totals, and one counts them, from when it linked."""
        tags, counts = {"worker": str(link.view.slot)}, speaks_for_it and link in self._totals
        self._follow(m.output_tokens, link, link.output_tokens, tags)
        for counter, total, more in _totals(m, load := link.view.load):
            self._follow(counter, link, total, tags | more, counts)
        steps = self._growth(link, "steps", load.steps)
        tokens = self._growth(link, "their tokens", load.computed_tokens)
        if counts and steps and tokens:
            m.step_size.observe_many(steps, tokens)

    async def _set_gauges(self) -> None:
        for model in self._router.models:
            m = self.metrics_of(model.name)
            m.workers.set(len(model.links))
            m.asleep.set(int(model.fleet.asleep))
            m.ledger_away.set(int(self._router.bank.away))
            await _drain(deque(model.links), partial(_set_worker_gauges, m))

    def _count_request(self, record: RequestRecord) -> None:
        m, outcome = self.metrics_of(record.model), "ok"
        if record.error:
            outcome = next(x for kind, x in _REASONS.items() if issubclass(record.error, kind))
        if outcome == "overloaded" and record.background:
            outcome = "deferred"
        if outcome == "abort":
            m.successes.inc(1, {"finished_reason": outcome})  # where vLLM counts it
        elif record.error:
            m.failures.inc(1, {"reason": outcome})
        if record.round and record.assignment:
            _count_placed(m, record, record.round, record.assignment)
        if record.tenant is None:
            return
        trace_id = self._trace(record, outcome) if self._trace else ""
        # Refusals may come in floods, and get no line.
        if self._log and (record.round or outcome in ("unavailable", "failed")):
            self._log.info("%s", _line(record, outcome, trace_id))


def _set_worker_gauges(m: Metrics, link: WorkerLink) -> None:
    about, load, tags = link.about, link.view.load, {"worker": str(link.view.slot)}
    m.running.set(load.running, tags)
    m.waiting.set(load.waiting + link.view.num_queued + link.view.others.queued, tags)
    m.kv_use.set(load.kv_blocks_in_use * about.block_size / (about.limits.kv_tokens or 1), tags)
    m.tip_tokens.set(load.tip_tokens, tags)
    m.stop_share.set(load.stop_share, tags)
    failed = any(pipeline.build.phase == "failed" for pipeline in about.pipelines.values())
    m.fallback.set(int(failed or "torch" in about.kernels), tags)


def _count_placed(
    m: Metrics, record: RequestRecord, result: RoundResult, assignment: Assignment
) -> None:
    m.placed.inc(1, {"worker": str(assignment.slot)})
    m.round_size.observe(result.size)
    m.prices.inc(result.payment / MICRO)
    if record.first_token_at:
        m.prompt_tokens.inc(record.prompt_tokens)
        m.cache_queries.inc(record.prompt_tokens)
        m.cache_hits.inc(record.cached_tokens)
        m.expected_hits.inc(record.prompt_tokens - assignment.uncached_tokens)
    if record.pipeline and not record.error:
        _count_run(m, record)
    elif not record.error:
        _count_generation(m, record)
    if not record.background:
        _count_times(m, record)


def _count_times(m: Metrics, record: RequestRecord) -> None:
    if record.first_token_at:
        m.first_token.observe(record.first_token_at - record.began)
        m.queue_time.observe(record.queued_s + record.waited_s)
    if record.error:
        return
    m.end_to_end.observe(seconds := record.ended - record.began, in_ray=not record.pipeline)
    if record.pipeline:
        m.pipeline_time.observe(seconds, {"pipeline": record.pipeline})
    elif record.first_token_at:
        prefill_s = record.first_token_at - record.queued_at - record.queued_s - record.waited_s
        decode_s = record.until(record.attempts[-1].ended_at) - record.first_token_at
        m.prefill_time.observe(prefill_s)
        m.decode_time.observe(decode_s)
        m.inference_time.observe(prefill_s + decode_s)
        if (longest := max(record.lengths)) > 1:
            m.token_time.observe(decode_s / (longest - 1))


def _count_generation(m: Metrics, record: RequestRecord) -> None:
    for reason in record.finish_reasons:
        m.successes.inc(1, {"finished_reason": reason})
    if not (record.first_token_at and record.asked):
        return
    m.prompt_length.observe(record.prompt_tokens)
    for length in record.lengths:
        m.output_length.observe(length)
    m.longest_output.observe(max(record.lengths))
    m.asked_choices.observe(record.asked.n)
    if record.asked.max_tokens is not None:
        m.asked_length.observe(record.asked.max_tokens)


def _count_run(m: Metrics, record: RequestRecord) -> None:
    tokens = (record.used or Usage()).prompt_tokens
    for node, own in (record.timings or {}).items():
        m.node_time.observe(own, {"pipeline": record.pipeline, "node": node})
    # vLLM counts embedding and scoring as requests like any other. Ray's export keeps them apart.
    m.successes.inc(1, {"finished_reason": "stop"}, in_ray=False)
    m.prompt_tokens.inc(tokens, in_ray=False)
    m.prompt_length.observe(tokens)


def _line(record: RequestRecord, outcome: str, trace_id: str) -> str:
    """As JSON, so that a client's id cannot forge a line."""
    used = record.used or Usage()
    fields = {
        "request_id": record.label or record.id,
        "trace_id": trace_id,
        "outcome": outcome,
        "tenant": record.tenant,
        "model": record.model,
        "worker": record.attempts and record.attempts[-1].worker,
        "pipeline": record.pipeline,
        "background": record.background,
        "prompt_tokens": used.prompt_tokens,
        "cached_tokens": used.cached_tokens,
        "output_tokens": used.output_tokens,
        "queued_s": round(record.queued_s, 4),
        "first_token_s": record.first_token_at and round(record.first_token_at - record.began, 4),
        "seconds": round(record.ended - record.began, 4),
    }
    return json.dumps({name: x for name, x in fields.items() if x})


def _totals(m: Metrics, load: Load) -> Iterator[tuple[Counter, int, Tags]]:
    """What a worker has counted since its start, each with its metric and further labels."""
    yield m.preemptions, load.preemptions, {}
    yield m.drafted, load.draft_tokens, {}
    yield m.accepted, load.accepted_draft_tokens, {}
    for source, tokens in zip(SOURCES, load.loaded_tokens, strict=False):
        yield m.loaded, tokens, {"source": source.name.lower()}


async def _drain(waiting: deque[T], report: Callable[[T], object]) -> None:
    for count in range(1, len(waiting) + 1):
        report(waiting.popleft())
        if not count % _REPORTS_IN_A_TURN:
            await asyncio.sleep(0)
