"""The processes that hold one model between them, and how they talk (tensor parallelism).

Rank 0 is the worker proper. It schedules, embeds, applies the head and samples. Every rank holds a
slice of each layer's heads and MLP columns, and the KV of those heads (Megatron-LM, arXiv
1909.08053). A layer costs two all-reduces, over NCCL or gloo. A step's inputs go over gloo, so that
no rank waits for its GPU to learn what to queue.
"""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

# The other ranks wait while the worker is idle. A rank that dies is noticed in other ways.
_PATIENCE = timedelta(days=3650)


class Meeting(NamedTuple):
    """Where rank 0 waits for the others."""

    host: str
    port: int
    size: int


class Gang:
    """One to a process. Making it waits for all the ranks."""

    def __init__(
        self,
        meeting: Meeting,
        rank: int,
        host: str,
        on_gpu: bool,
        on_loss: Callable[[], object],
        listener: socket.socket | None = None,
    ) -> None:
        """`host` is this process's address. Rank 0 has the `listener` of the meeting's port, as
        torch would listen on every interface."""
        self.rank, self.size, self._on_loss = rank, meeting.size, on_loss
        if interface := _interface_of(host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = dist.TCPStore(
            *meeting, is_master=not rank, master_listen_fd=listener.detach() if listener else None
        )
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=self.size, timeout=_PATIENCE
        )

    def share(self, tensor: Tensor) -> None:
        """Overwrite it with rank 0's."""
        self._collective(dist.broadcast, tensor, 0)

    def add_up(self, tensor: Tensor) -> None:
        self._collective(dist.all_reduce, tensor)

    def least(self, number: int) -> int:
        self._collective(dist.all_reduce, tensor := torch.tensor(number), dist.ReduceOp.MIN)
        return int(tensor)

    def _collective(self, operation: Callable[..., object], *args: Any) -> None:
        try:
            operation(*args)
        except RuntimeError:
            self._on_loss()
            raise


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(x.address == host for x in own)), None)
