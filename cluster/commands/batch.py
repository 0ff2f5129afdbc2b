"""`volery batch`. What only a run needs is imported then, since every command loads this module."""

import argparse
import dataclasses
import json
import os
import secrets
import ssl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from volery.common.options import Commands
from volery.protos.api.address import DEFAULT_HOST, DEFAULT_HTTP_PORT
from volery.protos.api.errors import SetupError

if TYPE_CHECKING:
    from volery.cluster.settings import Settings

DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_HTTP_PORT}"
MAX_CONCURRENCY = 16_384


def register(commands: Commands) -> None:
    parser = commands.add_parser("batch", help="answer a file of requests; run it again to resume")
    add = parser.add_argument
    add("source", type=Path, metavar="IN.jsonl", help="rows of custom_id, method, url and body")
    add("target", type=Path, metavar="OUT.jsonl", help="a result for each row, as they end")
    cluster = parser.add_mutually_exclusive_group()
    cluster.add_argument(
        "--url", default=DEFAULT_URL, help=f"of a cluster's HTTP port (default: {DEFAULT_URL})"
    )
    cluster.add_argument(
        "--serve",
        nargs=argparse.REMAINDER,
        help="start a cluster for the run; all that follows is as for `volery serve`",
    )
    add("--api-key", help="default: VOLERY_API_KEY")
    add("--tls-ca", metavar="FILE", help="for an https URL (default: the system's authorities)")
    for name in ("--tls-cert", "--tls-key"):
        add(name, metavar="FILE", help="the client's own, for mutual TLS")
    add("--concurrency", type=int, default=512, metavar="N", help="rows in flight (default: 512)")
    add("--retry-s", type=float, default=120, metavar="S",
        help="stop if the cluster is away for so long (default: 120)")  # fmt: skip
    add("--retry-failed", action="store_true", help="drop OUT's errors, and run those rows again")
    add("--no-reorder", dest="reorder", action="store_false", help="send the rows in file order")
    add("--no-yield", dest="background", action="store_false", help="send them as usual requests")
    add("--json", action="store_true", help="print the summary as JSON")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from volery.cluster.batch.job import Job
    from volery.cluster.batch.sender import Endpoint
    from volery.router.accounts.records import key_digest
    from volery.router.limits.process import allow_many_connections

    if not 1 <= args.concurrency <= MAX_CONCURRENCY:
        raise SetupError(f"--concurrency must be from 1 to {MAX_CONCURRENCY:,}")
    if not args.retry_s >= 0:
        raise SetupError("--retry-s must be at least 0")
    key = (args.api_key or os.environ.get("VOLERY_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError("the API key must be printable ASCII")
    tls = _tls(args)
    url, settings = _base_url(args.url, bool(tls)), _settings(args.serve)
    if settings and settings.api_key_digests and not key:  # they must not shut out the run itself
        key = secrets.token_hex(32)
        settings = dataclasses.replace(settings, api_key_digests=(key_digest(key),))
    allow_many_connections()
    with ExitStack() as files:
        job = Job(
            args.source,
            args.target,
            files,
            reorder=args.reorder,
            background=args.background,
            retry_failed=args.retry_failed,
        )
        tally = job.tally
        try:
            if job.pending:
                with _cluster(url, settings) as url:
                    job.run(Endpoint(url, key, tls), args.concurrency, args.retry_s)
        finally:
            print(json.dumps(dataclasses.asdict(tally)) if args.json else tally.summary())
            if left := tally.rows - tally.done:
                print(f"{left:,} rows are left: run it again to resume", file=sys.stderr)
    if not tally.succeeded:
        raise SetupError(f"every row failed; {args.target} has the errors")


def _base_url(given: str, has_tls: bool) -> str:
    """As a client's `base_url` may be written too, with /v1."""
    url = given if "://" in given else f"http{'s' * has_tls}://{given}"
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or parts.username or parts.query or parts.fragment:
        raise SetupError(f"--url must be like {DEFAULT_URL}")
    if has_tls and parts.scheme != "https":
        raise SetupError("the TLS flags need a --url that begins with https://")
    return url.rstrip("/").removesuffix("/v1")


def _tls(args: argparse.Namespace) -> ssl.SSLContext | None:
    if bool(args.tls_cert) != bool(args.tls_key):
        raise SetupError("TLS: a client's certificate and its key must be given together")
    if not (args.tls_ca or args.tls_cert):
        return None
    try:
        context = ssl.create_default_context(cafile=args.tls_ca)
        if args.tls_cert:
            context.load_cert_chain(args.tls_cert, args.tls_key, password="")
    except OSError as error:
        raise SetupError(f"TLS: the files must be PEM, with no password: {error}") from error
    return context


def _settings(flags: list[str] | None) -> "Settings | None":
    """The cluster is this run's alone, so it can start beside one that has the same settings."""
    if flags is None:
        return None
    from volery.cluster.flags import Parser, add_flags, settings_from_flags
    from volery.router.accounts.records import IN_MEMORY

    add_flags(parser := Parser(prog="volery batch IN.jsonl OUT.jsonl --serve"))
    settings = settings_from_flags(args := parser.parse_args(flags))
    return dataclasses.replace(
        settings,
        host=DEFAULT_HOST,
        grpc_port=0,
        http_port=0,
        tls_cert=None,
        tls_key=None,
        tls_client_ca=None,
        ledger=settings.ledger or IN_MEMORY,
        dashboard=bool(
            args.dashboard or {settings.dashboard_port, settings.metrics_port} != {None}
        ),
    )


@contextmanager
def _cluster(url: str, settings: "Settings | None") -> Iterator[str]:
    if not settings:
        yield url
        return
    from volery.cluster.commands.serve import open_dashboard, running

    with redirect_stdout(sys.stderr), running(settings, sys.stderr) as cluster:
        open_dashboard(cluster)
        yield cluster.url
