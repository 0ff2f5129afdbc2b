"""How many workers a cluster has, and what each of their processes gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from volery.cluster.settings import Settings
from volery.protos.api.errors import SetupError


@dataclass(frozen=True)
class RayNode:
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Layout:
    """With tensor parallelism, all but the first are for each rank."""

    workers: int  # the fewest, with autoscaling
    gpus: float
    cpus: float  # reserved from Ray
    threads: int
    memory_share: float  # of its GPU, or of its machine's memory


def plan_layout(settings: Settings, nodes: Sequence[RayNode]) -> Layout:
    """A private Ray cannot grow, so a layout that does not fit it is refused."""
    gpus, ranks = sum(node.gpus for node in nodes), settings.tensor_parallel
    private = settings.ray_address is None
    if settings.device == "cuda" or (settings.device == "auto" and gpus):
        each = settings.gpus_per_worker
        fit = int(gpus) * int(1 / each + 1e-9) // ranks
        workers = settings.workers or (1 if settings.max_workers else max(fit, 1))
        if private and (most := settings.max_workers or workers) > fit:
            raise SetupError(
                f"{most} worker(s) with {each * ranks:g} GPU each do not fit {gpus:g} GPU(s); "
                "lower workers, gpus_per_worker or tensor_parallel, or set device to cpu"
            )
        return Layout(workers, each, 0, settings.cpus_per_worker or 1, each)

    workers = settings.workers or 1
    processes = (settings.max_workers or workers) * ranks
    cores = [node.cpus for node in nodes if node.cpus]
    if not private and (cpus := settings.cpus_per_worker):  # more nodes may come
        return Layout(workers, 0, cpus, cpus, min(1, cpus / min(cores, default=cpus)))
    cores = cores or [1]
    share = min(cores) / math.ceil(processes / len(cores))
    threads = settings.cpus_per_worker or max(1, int(share))
    # Ray reserves whole CPUs or a part of one. Workers may outnumber the cores.
    reserved = min(threads, int(share) or math.floor(share * 1000) / 1000)
    memory = min(1, reserved / min(cores)) if len(cores) > 1 else 1 / processes
    return Layout(workers, 0, reserved, threads, memory)
