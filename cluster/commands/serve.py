"""`volery serve` and `volery drain`."""

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import TextIO

from volery.client import PipelineReplica
from volery.cluster.flags import add_flags, settings_from_flags
from volery.cluster.launch import Cluster, launch
from volery.cluster.settings import Settings
from volery.cluster.signals import interrupt_on_signals
from volery.common.options import Commands
from volery.common.probes import drain_node
from volery.protos.api.errors import SetupError


class _Interrupted(Exception):
    """Ctrl-C stops a running cluster at once. SIGTERM drains it."""


def register(commands: Commands) -> None:
    parser = commands.add_parser("serve", help="start a cluster, and run until Ctrl-C")
    add_flags(parser)
    parser.set_defaults(run=_serve)
    parser = commands.add_parser(
        "drain", help="let this node's router and workers finish, and stop them"
    )
    parser.set_defaults(run=lambda _: drain_node())


def _serve(args: argparse.Namespace) -> None:
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray prints its notices there
        contextlib.suppress(_Interrupted),
        running(settings_from_flags(args)) as cluster,
    ):
        try:
            open_dashboard(cluster)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt as stop:
            if stop.args != (signal.SIGTERM,):
                raise _Interrupted from None
            print("draining")


def open_dashboard(cluster: Cluster) -> None:
    if not cluster.start_dashboard:
        return
    try:
        watch = cluster.start_dashboard()
    except SetupError as error:
        print(f"{error}; the cluster goes on without it")
        return
    print(
        f"dashboard: open {watch.dashboard_url}, and paste the token from "
        f"{watch.token_source}\nmetrics: {watch.metrics_url}, with that as a bearer token; "
        f"vLLM's are at {cluster.url}/metrics"
    )


@contextlib.contextmanager
def running(settings: Settings, output: TextIO | None = sys.__stdout__) -> Iterator[Cluster]:
    """A cluster that has printed its `ready` line, and that any stop signal takes down in order."""
    interrupt_on_signals()
    with launch(settings) as cluster:
        interrupt_on_signals()  # Ray's C++ core may have put in a handler of its own
        workers = cluster.status.workers
        kernels = "".join(sorted({f", {w.kernels} kernels on {w.device}" for w in workers}))
        models = ", ".join(x.model for x in settings.by_model())
        routers = f"{settings.routers} routers, " * (settings.routers > 1)
        forms = sorted({_form(x) for w in workers for x in w.pipelines})
        pipelines = f", pipelines {', '.join(forms)}" * bool(forms)
        ranks = f" of {settings.tensor_parallel} ranks" * (settings.tensor_parallel > 1)
        print(
            f"ready: {models} at {cluster.address} (gRPC) and {cluster.url}/v1, "
            f"{routers}{len(workers)} worker(s){ranks}{kernels}{pipelines}",
            file=output,
            flush=True,
        )
        yield cluster


def _form(replica: PipelineReplica) -> str:
    later = " until it is compiled" * (replica.build.phase in ("building", "verifying"))
    return f"{replica.name} ({replica.form}{later})"
