"""Finds the processes of a cluster that a benchmark has started."""

import contextlib

import psutil


def listener(cluster: psutil.Process, port: int) -> psutil.Process:
    """The one that listens on this port."""
    for process in cluster.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(x.laddr.port == port and not x.raddr for x in process.net_connections()):
                return process
    raise LookupError(f"no process of the cluster listens on port {port}")
