"""Describes the machine, and measures what its memory and its multipliers can do."""

import platform
import time
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from volery.kernels.quantised import GROUP, Format
from volery.kernels.reference import Kernels
from volery.workers.models.layers.quantise import quantise


def describe_machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else cpu,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        **{package: _version(package) for package in ("torch", "triton", "transformers")},
    }


def measure_ceilings(
    kernels: Kernels, scale: float = 1, format: Format | None = None
) -> dict[str, float]:
    """The best rates seen on a large product, and on a read of far more than the caches hold.

    A CPU's product is short and tried often, so that a busy neighbour does not lower the ceiling.
    With a `format`, the product may have such weights.
    """
    device, dtype = kernels.device, kernels.dtype
    size, tries = (int(8192 * scale), 5) if device.type == "cuda" else (int(768 * scale), 200)
    size = max(size - size % GROUP, GROUP)
    x = torch.randn(size, size, device=device, dtype=dtype)
    packed = kernels.pack(quantise(x if device.type == "cuda" else x.bfloat16(), format, kernels))
    product = min(
        best_seconds(lambda: x @ x.T, device, tries),
        best_seconds(lambda: kernels.linear(x, packed, size), device, tries),
    )
    data = torch.ones(int((1 << 30 if device.type == "cuda" else 1 << 27) * scale), device=device)
    return {
        "flops": 2 * size**3 / product,
        "bytes_per_s": data.nbytes / best_seconds(data.sum, device),
    }


def best_seconds(run: Callable[[], object], device: torch.device, tries: int = 5) -> float:
    """The best of some tries, after one to warm up. On a GPU a try is a queue of launches."""
    launches = 10 if device.type == "cuda" else 1
    times = []
    for _ in range(tries + 1):
        start = time.perf_counter()
        for _ in range(launches):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / launches)
    return min(times[1:])


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
