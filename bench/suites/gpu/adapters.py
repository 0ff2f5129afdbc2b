"""The parts of `volery bench gpu` for LoRA adapters."""

from dataclasses import asdict, replace
from typing import Any

import torch

from volery.bench.suites.adapters.suite import run_benchmark
from volery.bench.suites.gpu.generation import device_of, scale_of, shape
from volery.bench.workloads.models import random_model
from volery.kernels.checks import check_kernels
from volery.workers.models.config import parse_config

Report = dict[str, Any]


def adapter_kernels(tiny: bool) -> Report:
    from volery.kernels.gpu.kernels import TritonKernels

    kernels = TritonKernels(device_of(tiny), torch.float16 if tiny else torch.bfloat16)
    sizes = parse_config(dict(shape(tiny))).kernel_shapes(16)[0]
    (result,) = check_kernels(kernels, replace(sizes, lora_rank=4 if tiny else 64))
    return {"ok": not result.problem, "checks": [asdict(result)]}


def adapters(tiny: bool) -> Report:
    model = random_model(shape(tiny), device_of(tiny))
    return run_benchmark(model, count=8, rank=16, rounds=3, scale=scale_of(tiny))
