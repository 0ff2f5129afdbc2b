"""The processes that hold one model between them, and how they talk (tensor parallelism).

Rank 0 is the worker proper. It schedules, embeds, applies the head and samples. Every rank holds a
slice of each layer's heads and MLP columns, and the KV of those heads (Megatron-LM, arXiv
1909.08053). A layer costs two all-reduces, over NCCL or gloo. A step's inputs go over gloo, so that
no rank waits for its GPU to learn what to queue.
"""

import json
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from volery.workers.distributed.shards import Shard

_TIMEOUT = timedelta(minutes=10)  # for the ranks to meet, and for a collective within a step
# For a rank that waits while another loads or is idle. One that dies is noticed in other ways.
_PATIENCE = timedelta(days=3650)


class Rendezvous(NamedTuple):
    """Where rank 0 waits for the others."""

    host: str
    port: int
    size: int


class TensorParallelGroup:
    """One to a process. Making it waits for all the ranks."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        rank: int,
        host: str,
        on_gpu: bool,
        on_loss: Callable[[], object],
        listener: socket.socket | None = None,
    ) -> None:
        """`host` is this process's address. Rank 0 has the `listener` of the rendezvous's port, as
        torch would listen on every interface."""
        self.rank, self.size, self._on_loss = rank, rendezvous.size, on_loss
        self.shard = Shard(rank, self.size)
        if interface := _interface_of(host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = dist.TCPStore(
            rendezvous.host,
            rendezvous.port,
            world_size=self.size,
            is_master=not rank,
            timeout=_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )
        if on_gpu:
            share_visible_gpus(store, rank, self.size, host)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=self.size, timeout=_TIMEOUT
        )
        self._patient = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self.buffer_bytes = self._start_nccl() if on_gpu else 0  # which torch does not count

    def announce(self, tensor: Tensor) -> None:
        """`broadcast` for a tensor on the host, however long rank 0 takes to have it."""
        self._collective(dist.broadcast, tensor, 0, self._patient)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite it with rank 0's."""
        self._collective(dist.broadcast, tensor, 0)

    def all_reduce(self, tensor: Tensor) -> None:
        self._collective(dist.all_reduce, tensor)

    def min(self, number: int) -> int:
        tensor = torch.tensor(number)
        self._collective(dist.all_reduce, tensor, dist.ReduceOp.MIN, self._patient)
        return int(tensor)

    def _start_nccl(self) -> int:
        """It connects and takes its buffers at first use, which must precede the pool's sizing."""
        large = torch.zeros(1 << 22, device="cuda")
        free, _ = torch.cuda.mem_get_info()
        for tensor in (large[:1], large):  # the size decides the algorithm
            self.broadcast(tensor)
            self.all_reduce(tensor)
        torch.cuda.synchronize()
        return max(free - torch.cuda.mem_get_info()[0], 0)

    def _collective(self, operation: Callable[..., object], *args: Any) -> None:
        try:
            operation(*args)
        except RuntimeError:
            self._on_loss()
            raise


def share_visible_gpus(store: dist.Store, rank: int, size: int, host: str) -> None:
    """Ray shows each rank its own GPU alone, and NCCL goes peer to peer only to one that it sees.

    A rank's own stays first, so that it is still the default device. CUDA must not have started.
    """
    own = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    store.set(f"gpus/{rank}", json.dumps([host, own]))
    everyone = [json.loads(store.get(f"gpus/{other}")) for other in range(size)]
    if own:
        near = dict.fromkeys([own, *(gpus for where, gpus in everyone if where == host)])
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(near)


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(x.address == host for x in own)), None)
