"""Chooses the fastest kernels that work on a device, and says so when it falls back. Internal."""

import logging
import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from filelock import FileLock

from volery.kernels.checks import KernelShape, check_kernels
from volery.kernels.cpu.build import BuildError, cache_folder
from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.reference import Kernels

if TYPE_CHECKING:
    from volery.kernels.gpu.kernels import TritonKernels

logger = logging.getLogger(__name__)


def select_kernels(device: torch.device, dtype: torch.dtype, *shapes: KernelShape) -> Kernels:
    """There is a shape for each kind of layer that the model has."""
    try:
        if device.type == "cpu":
            return CpuKernels()
        from volery.kernels.gpu.kernels import TritonKernels  # Triton exists on Linux only
    except (BuildError, ImportError) as error:
        logger.warning("FALLING BACK to plain torch kernels, which are much slower: %s", error)
        return Kernels(device, dtype)
    verified(kernels := TritonKernels(device, dtype), *shapes)
    gated = next((x for x in shapes if x.intermediate and x.activation == "silu"), None)
    kernels.fuses_gate = kernels.fuses_gate and bool(gated and _fusing_pays(kernels, gated))
    return kernels


def verify_quantised(kernels: Kernels, *shapes: KernelShape) -> None:
    """Once a model is loaded, as only its tensors tell which kinds of weights it has."""
    if kernels.name.startswith("triton"):
        shape = max(shapes, key=lambda x: bool(x.routing))
        verified(kernels, *(replace(shape, weights=kind) for kind in list(kernels.weight_kinds)))


def verify_lora(kernels: Kernels, shape: KernelShape, rank: int) -> None:
    if kernels.name.startswith("triton"):
        verified(kernels, replace(shape, lora_rank=rank))


def _fusing_pays(kernels: "TritonKernels", shape: KernelShape) -> bool:
    """The verdict is kept, as compiled graphs depend on it and a close trial may go either way."""
    facts = torch.cuda.get_device_name(kernels.device), torch.__version__, kernels.dtype
    name = re.sub(r"\W+", "-", " ".join(map(str, (*facts, shape.hidden, shape.intermediate))))
    try:
        verdict = cache_folder() / "trials" / f"gated-{name}"
        if not verdict.exists():
            verdict.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(verdict.with_suffix(".lock")):
                if not verdict.exists():
                    seconds = gated_linear_seconds(kernels, shape)
                    (draft := verdict.with_suffix(".new")).write_text(
                        min(seconds, key=seconds.__getitem__)
                    )
                    draft.replace(verdict)
        return verdict.read_text() == "fused"
    except Exception as error:  # Triton's compiler has errors of its own
        logger.warning(
            "FALLING BACK to cuBLAS for the gated product, as its trial failed: %s", error
        )
        return False


def gated_linear_seconds(kernels: "TritonKernels", shape: KernelShape) -> dict[str, float]:
    """Both forms on a full step, as which is faster depends on the card and the model."""
    from triton.testing import do_bench_cudagraph

    x = torch.randn(2048, shape.hidden, device=kernels.device, dtype=kernels.dtype)
    weight = torch.randn(2 * shape.intermediate, shape.hidden, device=x.device, dtype=x.dtype)

    def seconds(form: Kernels) -> float:
        run = partial(form.gated_linear, x, weight, shape.intermediate, None)
        return do_bench_cudagraph(run, rep=2, return_mode="min") / 1e3

    return {"fused": seconds(kernels), "cublas": seconds(kernels.for_few_rows())}


def verified(kernels: Kernels, *shapes: KernelShape) -> Kernels:
    """Replace each kernel that disagrees with the reference, whose layouts `kernels` must share."""
    reference = Kernels(kernels.device, kernels.dtype)
    failed = {x.kernel: x for shape in shapes for x in check_kernels(kernels, shape) if x.problem}
    for result in failed.values():
        logger.error(
            "FALLING BACK to plain torch for %s, which is much slower: the %s kernel failed its "
            "check (%s)",
            *(result.kernel, kernels.name, result.problem),
        )
        setattr(kernels, result.kernel, getattr(reference, result.kernel))
        kernels.own_attention &= not result.kernel.endswith(("attention", "experts", "delta_net"))
    if failed:
        kernels.name += f" (torch for {', '.join(failed)})"
    return kernels
