"""What /metrics answers: an address looks like one vLLM server for each model.

Routers may share the address, and a scrape reaches any one of them. That one asks the others at
that moment, as a copy that was a second old would make a counter go back. Counters and histograms
keep a series for each router, or their sum would fall when one stops. A gauge is one series, since
load balancers read only one.
"""

import asyncio
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.utils import floatToGoString

from volery.router.core import Router
from volery.router.observability.instruments import Counter, Histogram, Instrument, Tags
from volery.router.observability.metrics import Metrics
from volery.router.observability.monitor import Monitor
from volery.router.served_model import ServedModel

_ENGINE = {"engine": "0"}  # vLLM's data-parallel rank
_DECLARED = Metrics(None, "")


class _Part(NamedTuple):
    """One router's."""

    router: str
    http_port: int
    models: Mapping[str, Mapping[str, Any]]  # each one's values, by the metric's name


class _Pool(NamedTuple):
    """A model's KV, over all of its workers. Every router sees the same."""

    block_size: int
    blocks: int
    share_in_use: float


class Scrapes:
    def __init__(self, router: Router, monitor: Monitor) -> None:
        self._router, self._monitor = router, monitor
        self._turn = asyncio.Lock()
        self._latest, self._begun_at = b"", 0.0
        self._http_port = 0

    def serve_on(self, http_port: int) -> None:
        self._http_port = http_port
        self._router.peers.answers["metrics"] = self._own_part

    async def text(self) -> bytes:
        """Scrapes that wait together get one answer, so a crowd of them costs as much as one."""
        asked_at = time.monotonic()
        async with self._turn:
            if self._begun_at <= asked_at:
                now = time.monotonic()
                self._latest, self._begun_at = await self._rendered(), now
            return self._latest

    async def _rendered(self) -> bytes:
        answers = [await self._own_part(), *await self._router.peers.ask_this_host("metrics")]
        parts = [x for x in map(_Part._make, answers) if x.http_port == self._http_port]
        pools = {model.name: _pool(model) for model in self._router.models}
        page = _Page(parts, pools)
        return await asyncio.to_thread(generate_latest, page)

    async def _own_part(self) -> _Part:
        await self._monitor.count()
        peers, models = self._router.peers, {}
        num_routers = len(peers.everyone)
        for model in self._router.models:
            m, views = self._monitor.metrics_of(model.name), [x.view for x in model.links]
            values: dict[str, Any] = {
                x.name: x.value.copy() for x in m.of_vllm if isinstance(x, Counter | Histogram)
            }
            # Each router has an equal share of what the workers hold, so that all add up to it.
            running = sum(x.load.running + x.load.pipeline_requests for x in views)
            at_workers = sum(x.load.waiting for x in views)
            here = sum(x.num_queued for x in views) + model.fleet.num_waiting
            values[m.running.name] = running / num_routers
            values[m.waiting.name] = at_workers / num_routers + here
            models[model.name] = values
        return _Part(peers.endpoint.id, self._http_port, models)


def _pool(model: ServedModel) -> _Pool:
    size = model.fleet.block_size
    tokens = sum(x.about.limits.kv_tokens for x in model.links)
    in_use = sum(x.view.load.kv_blocks_in_use * x.about.block_size for x in model.links)
    return _Pool(size, tokens // (size or 1), in_use / (tokens or 1))


@dataclass
class _Page:
    """A collector for prometheus_client. It holds copies, so any thread may render it."""

    parts: list[_Part]
    pools: dict[str, _Pool]

    def collect(self) -> Iterator[Metric]:
        for metric in _DECLARED.of_vllm:
            family = Metric(f"vllm:{metric.name}", metric.text, type(metric).__name__.lower())
            for model in self.pools:
                for suffix, tags, value in self._samples(metric, model):
                    labels = _ENGINE | {"model_name": model} | tags
                    family.add_sample(family.name + suffix, labels, value)
            yield family
        family = Metric("vllm:cache_config_info", "The KV pools of all workers", "gauge")
        for model, pool in self.pools.items():
            sizes = {"block_size": str(pool.block_size), "num_gpu_blocks": str(pool.blocks)}
            family.add_sample(family.name, _ENGINE | {"model_name": model} | sizes, 1)
        yield family

    def _samples(self, metric: Instrument, model: str) -> Iterator[tuple[str, Tags, float]]:
        if metric is _DECLARED.kv_use:
            yield "", {}, self.pools[model].share_in_use
            return
        values = {x.router: x.models[model][metric.name] for x in self.parts if model in x.models}
        if not isinstance(metric, Counter | Histogram):
            yield "", {}, sum(values.values())
        for router, value in values.items():
            tags = {"router": router}
            if isinstance(metric, Counter):
                for key, total in value.items():
                    yield "_total", tags | ({metric.label: key} if key else {}), total
            elif isinstance(metric, Histogram):
                *counts, total = value
                bounds = map(floatToGoString, [*metric.bounds, float("inf")])
                for bound, count in zip(bounds, accumulate(counts), strict=True):
                    yield "_bucket", tags | {"le": bound}, count
                yield "_count", tags, sum(counts)
                yield "_sum", tags, total
