"""The worker as a Ray Serve replica. Serve starts, checks and replaces it; tokens bypass Serve.

Torch is imported late, because the router and Serve's controller load this module too.
"""

import asyncio
import gc
import logging
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import ray
from ray import serve
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from volery.common.imports import lasting_imports
from volery.common.probes import answer_probes
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.frames import Endpoint
from volery.workers.options import CompileMode, EngineOptions

if TYPE_CHECKING:
    from volery.workers.distributed.group import Rendezvous, TensorParallelGroup

logger = logging.getLogger(__name__)

# Kernels fill every core. The router and the heartbeats need little time, but need it at once.
_NICENESS = 10


@dataclass(frozen=True, kw_only=True)
class WorkerPlan:
    model: str  # a folder, or a hub name with its commit
    pins: dict[str, str]  # the same for each name that the pipelines give a model
    options: EngineOptions
    pipelines: list[PipelineSpec]
    pipelines_only: bool
    compile: CompileMode
    share: float  # of the device's memory; this and the threads are each rank's
    threads: int
    ranks: int
    drain_s: float
    stall_limit_s: float

    @property
    def on_gpu(self) -> bool:
        return self.options.device == "cuda"


class Worker:
    async def __init__(self, plan: WorkerPlan) -> None:  # type: ignore[misc]  # Serve awaits it
        with lasting_imports():
            from volery.workers.serving.replica import Replica, load_replica
            from volery.workers.serving.server import WorkerServer

        self._plan, host = plan, ray.util.get_node_ip_address()
        self._ranks: list[Any] = []  # an actor lives as long as its handle
        self._stopping: asyncio.Task[None] | None = None
        join, following = self._start_ranks(host) if plan.ranks > 1 else (None, [])

        def load() -> Replica:
            _prepare_thread(plan)
            return load_replica(
                plan.model,
                plan.options,
                plan.pipelines,
                pipelines_only=plan.pipelines_only,
                compile=plan.compile,
                share=plan.share,
                tp_group=join() if join else None,
                pins=plan.pins,
            )

        worker_id = serve.get_replica_context().replica_id.unique_id
        server = WorkerServer(worker_id, host, plan.stall_limit_s)
        for first in asyncio.as_completed([server.start(load), *following]):
            self._endpoint = await first  # another rank ends only by failing
            break
        self._server, self._following = server, following
        gc.collect()
        gc.freeze()  # or each full collection walks torch's modules, for as long as many GPU steps
        self._probes = answer_probes("worker", lambda: server.healthy, self.__del__)
        for rank in following:
            rank.add_done_callback(lambda _: _end_worker())

    async def endpoint(self, model: str, pins: dict[str, str]) -> Endpoint | None:
        """While a redeployment changes a model or its commit, each router gets only the workers
        of its own."""
        agree = all(self._plan.pins.get(name, pin) == pin for name, pin in pins.items())
        return self._endpoint if agree and model == self._plan.model else None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._server.pressure()

    async def check_health(self) -> None:
        if not self._server.healthy:
            raise RuntimeError("the engine crashed, stalled or was drained; see the worker's log")

    async def __del__(self) -> None:
        if hasattr(self, "_server"):
            stop = self._server.stop
            self._stopping = self._stopping or asyncio.create_task(stop(self._plan.drain_s))
            await asyncio.shield(self._stopping)

    def _start_ranks(
        self, host: str
    ) -> tuple[Callable[[], "TensorParallelGroup"], list["asyncio.Task[Any]"]]:
        """The other ranks take the other bundles of this replica's placement group, and end when
        it does. Returns how to join them, and their ends."""
        from volery.workers.distributed.group import Rendezvous, TensorParallelGroup

        listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        rendezvous = Rendezvous(host, listener.getsockname()[1], self._plan.ranks)
        group, ends = ray.util.get_current_placement_group(), []
        assert group
        for rank, bundle in list(enumerate(group.bundle_specs))[1:]:
            actor = ray.remote(Rank).options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            )
            self._ranks.append(actor.remote())
            run = self._ranks[-1].follow.remote(self._plan, rendezvous, rank)
            ends.append(asyncio.ensure_future(run))
        return lambda: TensorParallelGroup(
            rendezvous, 0, host, self._plan.on_gpu, _end_worker, listener
        ), ends


class Rank:
    """A further rank of a tensor-parallel worker."""

    def follow(self, plan: WorkerPlan, rendezvous: "Rendezvous", rank: int) -> NoReturn:
        from volery.workers.distributed.group import TensorParallelGroup
        from volery.workers.engine.execution.runner import ModelRunner
        from volery.workers.models.loader import load_model

        _prepare_thread(plan)
        tp_group = TensorParallelGroup(
            rendezvous, rank, ray.util.get_node_ip_address(), plan.on_gpu, ray.actor.exit_actor
        )
        decoder = load_model(plan.model, plan.options, tp_group).decoder
        ModelRunner(decoder, plan.options, plan.share).follow()


def _prepare_thread(plan: WorkerPlan) -> None:
    """For the thread that runs the kernels."""
    import torch

    torch.set_num_threads(plan.threads)
    if not plan.on_gpu and sys.platform == "linux":
        os.nice(_NICENESS)  # of this thread, and the kernels' threads that it starts
    log = logging.getLogger("volery")  # compiling takes long enough to need its progress
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def _end_worker() -> NoReturn:
    """A collective cannot be called off. To routers and to Serve, this is a worker that died."""
    logger.error("a rank of this worker was lost, so the worker ends")
    os._exit(1)
