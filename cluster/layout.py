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


def plan_layouts(models: Sequence[Settings], nodes: Sequence[RayNode]) -> list[Layout]:
    """One for each model. A private Ray cannot grow, so what does not fit it is refused."""
    gpus = sum(node.gpus for node in nodes)
    on_cpu = [x for x in models if x.device == "cpu" or (x.device == "auto" and not gpus)]
    processes = sum((x.max_workers or x.workers or 1) * x.tensor_parallel for x in on_cpu)
    layouts = [
        _on_cpus(x, nodes, processes) if x in on_cpu else _on_gpus(x, gpus, len(models) == 1)
        for x in models
    ]
    shares = [
        layout.gpus
        for settings, layout in zip(models, layouts, strict=True)
        for _ in range(layout.workers * settings.tensor_parallel * bool(layout.gpus))
    ]
    if models[0].ray_address is None and (needed := _gpus_for(shares)) > gpus:
        raise SetupError(
            f"the models' workers need {needed} GPU(s), and there are {gpus:g}; give small models "
            "a gpus_per_worker such as 0.5, or let them scale to zero"
        )
    return layouts


def _on_gpus(settings: Settings, gpus: float, fills: bool) -> Layout:
    each, ranks = settings.gpus_per_worker, settings.tensor_parallel
    fit = int(gpus) * int(1 / each + 1e-9) // ranks
    usual = max(fit, 1) if fills and not (settings.max_workers or settings.join) else 1
    workers = usual if settings.workers is None else settings.workers
    if settings.ray_address is None and (most := settings.max_workers or workers) > fit:
        raise SetupError(
            f"{most} worker(s) with {each * ranks:g} GPU each do not fit {gpus:g} GPU(s); "
            "lower workers, gpus_per_worker or tensor_parallel, or set device to cpu"
        )
    return Layout(workers, each, 0, settings.cpus_per_worker or 1, each)


def _gpus_for(shares: list[float]) -> int:
    """A share never spans two."""
    free: list[float] = []
    for share in sorted(shares, reverse=True):
        if (first := next((i for i, x in enumerate(free) if x > share - 1e-9), None)) is None:
            free.append(1 - share)
        else:
            free[first] -= share
    return len(free)


def _on_cpus(settings: Settings, nodes: Sequence[RayNode], processes: int) -> Layout:
    """The most `processes` of all models divide the cores."""
    workers = 1 if settings.workers is None else settings.workers
    cores = [node.cpus for node in nodes if node.cpus]
    if settings.ray_address and (cpus := settings.cpus_per_worker):  # more nodes may come
        return Layout(workers, 0, cpus, cpus, min(1, cpus / min(cores, default=cpus)))
    cores = cores or [1]
    share = min(cores) / math.ceil(processes / len(cores))
    threads = settings.cpus_per_worker or max(1, int(share))
    # Ray reserves whole CPUs or a part of one. Workers may outnumber the cores.
    reserved = min(threads, int(share) or math.floor(share * 1000) / 1000)
    memory = min(1, reserved / min(cores)) if len(cores) > 1 else 1 / processes
    return Layout(workers, 0, reserved, threads, memory)
