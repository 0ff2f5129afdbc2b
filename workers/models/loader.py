"""Settles the options that depend on the machine and the model, and loads the model."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from volery.common.hub import find_model
from volery.common.text.markers import TokenizerPair
from volery.common.text.vocabulary import Vocabulary
from volery.kernels.select import select_kernels
from volery.protos.api.errors import SetupError
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.models.checkpoint import Checkpoint
from volery.workers.models.config import ModelConfig
from volery.workers.models.decoder import Decoder
from volery.workers.models.shards import shard
from volery.workers.models.weights import WeightSource, build_decoder
from volery.workers.options import EngineOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded checkpoint, which a worker's engine and pipelines share."""

    decoder: Decoder
    weights: WeightSource
    vocabulary: Vocabulary
    tokenizer: "PreTrainedTokenizerFast | None" = None  # with none, every input is token ids

    @cached_property
    def tokenizers(self) -> TokenizerPair:
        if self.tokenizer is None:
            raise SetupError("the model has no tokenizer, so it takes token ids only")
        return TokenizerPair(self.tokenizer)

    @cached_property
    def fp8_mlp_decoder(self) -> Decoder:
        return self.decoder.with_fp8("gate_up", "down")

    @cached_property
    def fp8_decoder(self) -> Decoder:
        return self.fp8_mlp_decoder.with_fp8("qkv", "output")


def load_model(
    name: str, options: EngineOptions, tp_group: TensorParallelGroup | None = None
) -> Model:
    """`name` is a folder, a hub name, or `NAME@REVISION`."""
    checkpoint = Checkpoint.open(find_model(name), options.allow_unsupported, options.max_context)
    config, tensors = checkpoint.tensors()
    decoder = load_decoder(config, tensors.read, options, tp_group)
    return Model(decoder, tensors.read, checkpoint.vocabulary, checkpoint.tokenizer)


def step_tokens(options: EngineOptions, device: torch.device) -> int:
    """The most tokens in an engine step, and in a run that packs several pipeline requests."""
    return options.max_step_tokens or (8192 if device.type == "cuda" else 512)


def check_generates(config: ModelConfig) -> None:
    if not config.generates:
        raise SetupError(
            f"{config.architecture} cannot generate text; if it embeds or reranks, say so with "
            "--task; or use it in a pipeline, and set pipelines_only if it is the served model"
        )


def load_decoder(
    config: ModelConfig,
    weights: WeightSource,
    options: EngineOptions,
    tp_group: TensorParallelGroup | None = None,
) -> Decoder:
    if tp_group:
        config, weights = shard(config, weights, tp_group.rank, tp_group.size)
    max_context = context_limit(config, options)
    device = choose_device(options)
    shape = config.kernel_shape(options.block_size)
    kernels = select_kernels(device, _dtype(config, options, device), shape)
    return build_decoder(config, weights, kernels, max_context, tp_group)


def context_limit(config: ModelConfig, options: EngineOptions) -> int:
    if options.max_context and options.max_context > config.max_positions:
        raise SetupError(
            f"max_context {options.max_context} is over the model's own, {config.max_positions}"
        )
    return options.max_context or config.max_positions


def choose_device(options: EngineOptions) -> torch.device:
    if options.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if options.device == "cuda":
        raise SetupError(f"--device is cuda, but torch {torch.__version__} finds no GPU")
    return torch.device("cpu")


def _dtype(config: ModelConfig, options: EngineOptions, device: torch.device) -> torch.dtype:
    options.check_device(on_gpu=device.type == "cuda")
    if device.type == "cpu":
        return torch.float32
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    if config.dtype == torch.float16:
        return torch.float16
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    if dtype != config.dtype:
        logger.warning(
            "computing in %s, although the checkpoint is %s; the dtype setting overrides this",
            *(dtype, config.dtype),
        )
    return dtype
