"""The worker as a Ray Serve replica. Serve starts, checks and replaces it; tokens bypass Serve."""

import logging
import os
import sys

import ray
from ray import serve

from volery.protos.frames import Endpoint
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.engine.options import EngineOptions

# Kernels fill every core. The router and the heartbeats need little time, but need it at once.
_NICENESS = 10


class Worker:
    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor
        self,
        model: str,
        options: EngineOptions,
        pipelines: list[PipelineSpec],
        pipelines_only: bool,
        share: float,
        threads: int,
        drain_s: float,
        stall_limit_s: float,
    ) -> None:
        # Imported here because the router and Serve's controller load this module too.
        import torch

        from volery.workers.replica import Replica, load_replica
        from volery.workers.server import WorkerServer

        def load() -> Replica:
            torch.set_num_threads(threads)
            if options.device == "cpu" and sys.platform == "linux":
                os.nice(_NICENESS)  # of this thread, and the kernels' threads that it starts
            return load_replica(
                model, options, pipelines, pipelines_only=pipelines_only, share=share
            )

        log = logging.getLogger("volery")  # compiling takes long enough to need its progress
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
        log.propagate = False

        worker_id = serve.get_replica_context().replica_id.unique_id
        server = WorkerServer(worker_id, ray.util.get_node_ip_address(), stall_limit_s)
        self._endpoint = await server.start(load)
        self._server, self._drain_s = server, drain_s

    async def endpoint(self) -> Endpoint:
        return self._endpoint

    async def check_health(self) -> None:
        if not self._server.healthy:
            raise RuntimeError("the engine crashed or stalled; the worker's log has the cause")

    async def __del__(self) -> None:
        if hasattr(self, "_server"):
            await self._server.stop(self._drain_s)
