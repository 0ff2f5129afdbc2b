"""`volery status`, once or as a live view."""

import argparse
import json
import time
from collections.abc import Iterator

import grpc
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from volery.client import Build, Catalogue, Client, Status, VoleryError
from volery.cluster.commands.query import as_plain, client_command
from volery.common.options import Commands

_PERIOD_S = 1.0
_PASSING = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED


def register(commands: Commands) -> None:
    parser = client_command(commands, "status", "show the workers and their load", _run, admin=True)
    parser.add_argument("--watch", action="store_true", help="refresh each second, until Ctrl-C")


def _run(client: Client, args: argparse.Namespace) -> None:
    views = _keep_asking(client) if args.watch else [client.status(timeout=10)]
    if args.json:
        for status in views:
            print(json.dumps(as_plain(status)), flush=True)
    elif args.watch and Console().is_terminal:
        with Live(auto_refresh=False) as live:
            for status in views:
                live.update(_view(status), refresh=True)
    else:
        for status in views:
            Console().print(_view(status))


def _keep_asking(client: Client) -> Iterator[Status | None]:
    """None while a router that has answered before does not."""
    yield client.status(timeout=10)
    while True:
        time.sleep(_PERIOD_S)
        try:
            yield client.status(timeout=2 * _PERIOD_S)
        except VoleryError as error:
            if error.code() not in _PASSING:
                raise
            yield None


def _view(status: Status | None) -> RenderableType:
    if not status:
        return "The router does not answer."
    headers = "worker", "pid", "kernels", "waiting", "KV in use", "cached", "blocks"
    table = Table(*headers, title=Text(status.model) if len(status.models) < 2 else None, box=None)
    batches = Table(
        "worker", "batching", "batch size", "tip tokens", "STOP share", "drafts right", box=None
    )
    routing = Table("worker", "placement", "in the router", "blocks indexed", "tokens/s", box=None)
    placements = {x.name: x.placement for x in status.models}
    for w in status.workers:
        counts = w.waiting, w.kv_blocks_in_use, w.kv_blocks_cached, w.kv_blocks_total
        table.add_row(
            w.id + " (draining)" * w.draining,
            str(w.pid),
            f"{w.kernels}, {w.device}",
            *map(str, counts),
        )
        batches.add_row(
            w.id,
            w.batching,
            str(w.running),
            str(w.tip_tokens),
            f"{w.stop_share:.0%}",
            f"{w.accepted_draft_tokens:,} of {w.draft_tokens:,}",
        )
        speed = f"{w.tokens_per_s:,.0f}" if w.tokens_per_s else "-"
        routing.add_row(
            w.id,
            placements.get(w.model, status.placement),
            str(w.queued),
            str(w.kv_blocks_indexed),
            speed,
        )
    totals = f"{status.open_requests:,} open requests, {status.moves:,} moved from lost workers"
    parts: list[RenderableType] = [table, "", batches, "", routing, "", totals]
    if any(w.host_kv_tokens or w.disk_kv_tokens for w in status.workers):
        parts += ["", _tiers(status)]
    if len(status.models) > 1 or any(x.adapters or x.asleep for x in status.models):
        parts = [_models(status), "", *parts]
    if len(status.routers) > 1:
        table = Table("router", "pid", "open requests", box=None)
        for router in status.routers:
            table.add_row(router.id, str(router.pid), f"{router.open_requests:,}")
        parts += ["", table]
    if status.ledger_away:
        parts.append("The ledger is away, so requests are not priced.")
    if status.pipelines:
        table = Table("worker", "pipeline", "form", "build", "peak MB", "catalogues", box=None)
        for worker, x in ((w.id, x) for w in status.workers for x in w.pipelines):
            catalogues = ", ".join(map(_catalogue, x.catalogues))
            peak = f"{x.peak_bytes / 1e6:,.0f}"
            table.add_row(worker, x.name, x.form, Text(_progress(x.build)), peak, catalogues)
        parts += ["", table]
        for worker, x in ((w.id, x) for w in status.workers for x in w.pipelines if x.problem):
            parts.append(Text(f"Worker {worker} cannot serve {x.name}: {x.problem}"))
    return Group(*parts)


def _tiers(status: Status) -> Table:
    """All in tokens."""
    table = Table(
        "worker", "host tier", "disk tier", "from host", "from disk", "from peers", box=None
    )
    for w in status.workers:
        loaded = w.tokens_from_host, w.tokens_from_disk, w.tokens_from_peers
        table.add_row(w.id, *(f"{x:,}" for x in (w.host_kv_tokens, w.disk_kv_tokens, *loaded)))
    return table


def _models(status: Status) -> Table:
    table = Table("model", "workers", "open requests", "adapters", box=None)
    for x in status.models:
        workers = (
            "asleep" if x.asleep else " ".join(w.id for w in status.workers if w.model == x.name)
        )
        more = f" and {len(x.adapters) - 8:,} more" * (len(x.adapters) > 8)
        table.add_row(
            Text(x.name), workers, f"{x.open_requests:,}", Text(", ".join(x.adapters[:8]) + more)
        )
    return table


def _catalogue(x: Catalogue) -> str:
    stored = f", {x.source}" * (x.source != "file")
    return f"{x.name} {x.version} ({x.items:,} items{stored})"


def _progress(build: Build) -> str:
    if build.phase == "building":
        return f"building, {build.built} of {build.total}"
    return f"{build.phase}: {build.problem}" if build.problem else build.phase
