"""Turns what the router knows into metrics and log lines, once a second."""

import asyncio
import json
import logging
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from volery.protos.api import errors
from volery.protos.api.money import MICRO
from volery.protos.wire.frames import SOURCES, Load
from volery.router.accounts.records import Usage
from volery.router.core import Router
from volery.router.fleet.link import WorkerLink
from volery.router.observability.metrics import Metrics
from volery.router.record import RequestRecord

PERIOD_S = 1.0
_MOST_UNREPORTED = 65_536
_REPORTS_IN_A_TURN = 8  # of the event loop

T = TypeVar("T")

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
        self,
        router: Router,
        make_metrics: Callable[[str], Metrics],
        log: "logging.LoggerAdapter[Any] | None",
    ) -> None:
        """`make_metrics` is given a model's name."""
        self._router, self._make_metrics, self._log = router, make_metrics, log
        self._metrics: dict[str, Metrics] = {}
        self._ended: deque[RequestRecord] = deque(maxlen=_MOST_UNREPORTED)
        self._totals: dict[Hashable, int] = {}  # as of the last report
        for model in router.models:
            self._metrics_of(model.name)
        router.on_end = self._ended.append

    @property
    def num_unreported(self) -> int:
        return len(self._ended)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            await self.report()

    async def report(self) -> None:
        router, before, self._totals = self._router, self._totals, {}
        speaks_for_workers = router.peers.everyone[0].endpoint == router.peers.endpoint

        def follow(counter: Any, source: Hashable, total: int, tags: dict[str, str]) -> None:
            self._totals[counter, source] = total
            _add(counter, total - before.get((counter, source), 0), tags)

        for model in router.models:
            m = self._metrics_of(model.name)
            m.workers.set(len(model.links))
            m.asleep.set(int(model.fleet.asleep))
            m.ledger_away.set(int(router.bank.away))
            follow(m.moves, model, model.num_moves, {})
            for link in model.links:
                tags = {"worker": str(link.view.slot)}
                follow(m.output_tokens, link, link.output_tokens, tags)
                for counter, total, more in (
                    _totals(m, link.view.load) if speaks_for_workers else ()
                ):
                    before.setdefault((counter, source := (link, *more.values())), total)
                    follow(counter, source, total, tags | more)
                self._worker(m, link, tags)
            for link in list(model.links):
                await _drain(link.token_gaps, m.inter_token.observe)
        await _drain(self._ended, self._count_request)

    def _metrics_of(self, model: str) -> Metrics:
        if model not in self._metrics:
            self._metrics[model] = metrics = self._make_metrics(model)
            for reason in set(_REASONS.values()) - {"abort"}:
                _add(metrics.failures, 0, {"reason": reason})
        return self._metrics[model]

    def _worker(self, m: Metrics, link: WorkerLink, tags: dict[str, str]) -> None:
        about, load = link.about, link.view.load
        m.running.set(load.running, tags)
        m.waiting.set(load.waiting + link.view.num_queued + link.view.others.queued, tags)
        m.kv_use.set(load.kv_blocks_in_use * about.block_size / (about.limits.kv_tokens or 1), tags)
        m.tip_tokens.set(load.tip_tokens, tags)
        m.stop_share.set(load.stop_share, tags)
        failed = any(pipeline.build.phase == "failed" for pipeline in about.pipelines.values())
        m.fallback.set(int(failed or "torch" in about.kernels), tags)

    def _count_request(self, record: RequestRecord) -> None:
        m, outcome = self._metrics_of(record.model), "ok"
        if record.error:
            outcome = next(x for kind, x in _REASONS.items() if issubclass(record.error, kind))
        if outcome == "abort":
            m.successes.inc(1, {"finished_reason": outcome})  # where vLLM counts it
        elif record.error:
            m.failures.inc(1, {"reason": outcome})
        # Refusals may come in floods, and get no line.
        if not (record.round and record.assignment):
            if outcome in ("unavailable", "failed"):
                self._write(record, outcome)
            return

        seconds = record.ended - record.began
        m.placed.inc(1, {"worker": str(record.assignment.slot)})
        m.round_size.observe(record.round.size)
        _add(m.prices, record.round.payment / MICRO)
        if record.first_token_at:
            m.first_token.observe(record.first_token_at - record.began)
            m.queue_time.observe(record.queued_s + record.waited_s)
            m.prompt_tokens.inc(record.prompt_tokens)
            m.cache_queries.inc(record.prompt_tokens)
            _add(m.cache_hits, record.cached_tokens)
            _add(m.expected_hits, record.prompt_tokens - record.assignment.uncached_tokens)
        if record.pipeline and not record.error:
            m.pipeline_time.observe(seconds, {"pipeline": record.pipeline})
            for node, own in (record.timings or {}).items():
                m.node_time.observe(own, {"pipeline": record.pipeline, "node": node})
        elif not record.error:
            m.end_to_end.observe(seconds)
            for reason in record.finish_reasons:
                m.successes.inc(1, {"finished_reason": reason})
        self._write(record, outcome)

    def _write(self, record: RequestRecord, outcome: str) -> None:
        """As JSON, so that a client's id cannot forge a line."""
        if not self._log or record.tenant is None:
            return
        used = record.used or Usage()
        fields = {
            "request_id": record.label or record.id,
            "outcome": outcome,
            "tenant": record.tenant,
            "model": record.model,
            "worker": record.worker,
            "pipeline": record.pipeline,
            "prompt_tokens": used.prompt_tokens,
            "cached_tokens": used.cached_tokens,
            "output_tokens": used.output_tokens,
            "queued_s": round(record.queued_s, 4),
            "seconds": round(record.ended - record.began, 4),
        }
        self._log.info("%s", json.dumps({name: x for name, x in fields.items() if x}))


def _totals(m: Metrics, load: Load) -> Iterator[tuple[Any, int, dict[str, str]]]:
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


def _add(counter: Any, amount: float, tags: dict[str, str] | None = None) -> None:
    """Ray refuses 0. A series should exist before its first event, or `rate` misses that one."""
    counter.inc(max(amount, sys.float_info.min), tags)
