"""Chooses the fastest kernels that work on a device, and says so when it falls back. Internal."""

import logging

import torch

from volery.kernels.build import BuildError
from volery.kernels.checks import KernelShape, check_kernels
from volery.kernels.cpu import CpuKernels
from volery.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def select_kernels(device: torch.device, dtype: torch.dtype, shape: KernelShape) -> Kernels:
    try:
        if device.type == "cpu":
            return CpuKernels()
        from volery.kernels.gpu import TritonKernels  # Triton exists on Linux only
    except (BuildError, ImportError) as error:
        logger.warning("FALLING BACK to plain torch kernels, which are much slower: %s", error)
        return Kernels(device, dtype)
    return verified(TritonKernels(device, dtype), shape)


def verified(kernels: Kernels, shape: KernelShape) -> Kernels:
    """Replace each kernel that disagrees with the reference, whose layouts `kernels` must share."""
    reference = Kernels(kernels.device, kernels.dtype)
    failed = [result for result in check_kernels(kernels, shape) if result.problem]
    for result in failed:
        logger.error(
            "FALLING BACK to plain torch for %s, which is much slower: the %s kernel failed its "
            "check (%s)",
            *(result.kernel, kernels.name, result.problem),
        )
        setattr(kernels, result.kernel, getattr(reference, result.kernel))
        kernels.own_attention &= result.kernel != "attention"
    if failed:
        kernels.name += f" (torch for {', '.join(result.kernel for result in failed)})"
    return kernels
