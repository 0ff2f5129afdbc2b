"""Settles the options that depend on the machine and the model, and loads the model."""

import torch

from volery.kernels.select import select_kernels
from volery.protos.errors import SetupError
from volery.workers.engine.options import EngineOptions
from volery.workers.models.config import ModelConfig
from volery.workers.models.decoder import Decoder
from volery.workers.models.weights import WeightSource, build_decoder


def load_decoder(config: ModelConfig, weights: WeightSource, options: EngineOptions) -> Decoder:
    max_context = context_limit(config, options)
    device = _device(options)
    shape = config.kernel_shape(options.block_size)
    kernels = select_kernels(device, _dtype(config, options, device), shape)
    return build_decoder(config, weights, kernels, max_context)


def context_limit(config: ModelConfig, options: EngineOptions) -> int:
    if options.max_context and options.max_context > config.max_positions:
        raise SetupError(
            f"max_context {options.max_context} is over the model's own, {config.max_positions}"
        )
    return options.max_context or config.max_positions


def _device(options: EngineOptions) -> torch.device:
    if options.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if options.device == "cuda":
        raise SetupError(f"device is cuda, but torch {torch.__version__} finds no GPU")
    return torch.device("cpu")


def _dtype(config: ModelConfig, options: EngineOptions, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        if options.dtype not in ("auto", "float32"):
            raise SetupError(f"dtype {options.dtype} needs a GPU; a CPU computes in float32")
        return torch.float32
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if config.dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        return torch.float16
    return config.dtype
