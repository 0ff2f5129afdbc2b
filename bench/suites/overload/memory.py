"""`volery bench overload --only memory`: no two requests share a prompt, a salt or a schema."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
import psutil
from rich.table import Table

from volery.bench.harness.child import listener
from volery.bench.suites.overload.cluster import TENANTS
from volery.bench.suites.overload.raw_client import CHAT, RawClient

Report = dict[str, Any]

_WINDOWS, _CONCURRENCY = 10, 16


def run_memory(client: RawClient, cluster: psutil.Process, requests: int) -> Report:
    """The worker's memory includes that of the processes in which it tries grammars."""
    router = listener(cluster, client.grpc_port)
    worker = psutil.Process(client.status().workers[0].pid)

    def ask(number: int) -> str:
        prompt, salt = f"{number} owls and wrens; " * 20, f"salt {number}"
        schema = orjson.dumps({"properties": {f"p{number}": {"maximum": number}}}).decode()
        if number % 2:
            params = {"json_schema": schema, "max_tokens": 3}
            return client.generate(text=prompt, cache_salt=salt, params=params)
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 3}
        body |= {"cache_salt": salt, "guided_json": schema, f"key{number}": 0}
        return client.post(CHAT, body, number // 2 % TENANTS)

    report: Report = {"requests": requests, "router_mb": [], "worker_mb": [], "failures": []}
    with ThreadPoolExecutor(_CONCURRENCY) as threads:
        for window in range(_WINDOWS):
            numbers = range(window * requests // _WINDOWS, (window + 1) * requests // _WINDOWS)
            report["failures"] += filter(None, threads.map(ask, numbers))
            report["router_mb"].append(router.memory_info().rss / 1e6)
            family = worker, *worker.children(recursive=True)
            report["worker_mb"].append(sum(x.memory_info().rss for x in family) / 1e6)
            print(f"memory: {numbers.stop:,} of {requests:,} requests", file=sys.stderr)
    return report


def as_table(report: Report) -> Table:
    table = Table(box=None, show_header=False, caption_justify="left")
    for name in ("router", "worker"):
        table.add_row(name, ", ".join(f"{x:,.0f}" for x in report[f"{name}_mb"]) + " MB")
    table.caption = f"After each tenth of {report['requests']:,}; {len(report['failures'])} failed."
    return table
