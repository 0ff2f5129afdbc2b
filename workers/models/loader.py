"""Settles the options that depend on the machine and the model, and loads the model."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from volery.common.hub import find_model
from volery.common.sentence_model import SentenceModel
from volery.common.text.markers import TokenizerPair
from volery.common.text.vocabulary import Vocabulary
from volery.kernels.quantised import Format, Weight, widened
from volery.kernels.reference import Kernels
from volery.kernels.select import select_kernels, verify_quantised
from volery.protos.api.errors import SetupError
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.distributed.shards import WHOLE, Shard
from volery.workers.models.checkpoint import Checkpoint
from volery.workers.models.config import ModelConfig
from volery.workers.models.decoder import Decoder
from volery.workers.models.layers.layer import Layer
from volery.workers.models.layers.quantise import quantise
from volery.workers.models.layers.stored import Shape, WeightSource, norm
from volery.workers.models.layers.token_inputs import TokenInputs
from volery.workers.models.network import Encoder, Network
from volery.workers.models.tensors import StoredTensors
from volery.workers.options import EngineOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded checkpoint, which a worker's engine and pipelines share."""

    network: Network
    weights: WeightSource
    vocabulary: Vocabulary
    tokenizer: "PreTrainedTokenizerFast | None" = None  # with none, every input is token ids
    sentence: SentenceModel = field(default_factory=SentenceModel)
    folder: Path | None = None
    fingerprint: str = ""  # of its files; with none, nothing that it computes is cached
    quantization: str = ""  # the format that it got at load, or the method that it is published in

    @property
    def config(self) -> ModelConfig:
        return self.network.config

    @property
    def decoder(self) -> Decoder:
        if not isinstance(self.network, Decoder):
            raise _cannot_generate(self.config)
        return self.network

    def weights_of(self, module: str | None) -> WeightSource:
        """Those of a sentence-transformers module, by its folder, or else the model's own."""
        if module is None or not self.folder:
            return self.weights
        return StoredTensors(self.folder, self.config, module).read

    @cached_property
    def tokenizers(self) -> TokenizerPair:
        if self.tokenizer is None:
            raise SetupError("the model has no tokenizer, so it takes token ids only")
        return TokenizerPair(self.tokenizer)

    @cached_property
    def fp8_mlp_network(self) -> Network:
        return self.network.with_fp8("gate_up", "down")

    @cached_property
    def fp8_network(self) -> Network:
        return self.fp8_mlp_network.with_fp8("qkv", "output")


def load_model(
    name: str, options: EngineOptions, tp_group: TensorParallelGroup | None = None
) -> Model:
    """`name` is a folder, a hub name, or `NAME@REVISION`."""
    checkpoint = Checkpoint.open(find_model(name), options.allow_unsupported, options.max_context)
    config, tensors = checkpoint.tensors()
    if options.quantization and config.scheme.method:
        logger.warning(
            "%s is published in %s, so it is not quantised again", name, config.scheme.method
        )
        options = replace(options, quantization=None)
    network = load_network(config, tensors.read, options, tp_group)
    return Model(
        replace(network, folder=checkpoint.folder) if isinstance(network, Decoder) else network,
        tensors.read,
        checkpoint.vocabulary,
        checkpoint.tokenizer,
        checkpoint.sentence,
        checkpoint.folder,
        checkpoint.fingerprint() + (options.quantization or ""),
        options.quantization or config.scheme.method,
    )


def check_generates(config: ModelConfig) -> None:
    if not config.generates:
        raise _cannot_generate(config)


def _cannot_generate(config: ModelConfig) -> SetupError:
    return SetupError(
        f"{config.architecture} cannot generate text; if it embeds, reranks or classifies, say so "
        "with --task; or use it in a pipeline, and set pipelines_only if it is the served model"
    )


def load_network(
    config: ModelConfig,
    weights: WeightSource,
    options: EngineOptions,
    tp_group: TensorParallelGroup | None = None,
) -> Network:
    max_context, device = context_limit(config, options), choose_device(options)
    shapes = _for_rank(config, tp_group).kernel_shapes(options.block_size)
    if options.kv_dtype == "int8":
        shapes += [replace(x, int8_kv=True) for x in shapes if not (x.delta or x.two_way)]
    kernels = select_kernels(device, _dtype(config, options, device), *shapes)
    network: Network
    if config.causal:
        network = build_decoder(
            config, weights, kernels, max_context, tp_group, options.quantization
        )
    else:
        network = build_encoder(config, weights, kernels, options.quantization)
    verify_quantised(kernels, *shapes)
    return network


def build_encoder(
    config: ModelConfig, read: WeightSource, kernels: Kernels, format: Format | None = None
) -> Encoder:
    """On a CPU the large table of tokens stays in its stored type."""
    ends = {}
    for name, shape in config.vocabulary.stored_shapes(config.layer.hidden).items():
        tensor = widened(read(f"model.{name}", shape))
        stays = name == "embed_tokens.weight" and kernels.device.type == "cpu"
        dtype = tensor.dtype if stays else kernels.dtype
        ends[name.replace(".", "_")] = tensor.to(kernels.device, dtype, copy=True)
    return Encoder(config, kernels, _load_layers(config, read, kernels, WHOLE, format), ends)


def build_decoder(
    config: ModelConfig,
    read: WeightSource,
    kernels: Kernels,
    max_context: int,
    tp_group: TensorParallelGroup | None = None,
    format: Format | None = None,
) -> Decoder:
    shard, hidden = tp_group.shard if tp_group else WHOLE, config.layer.hidden

    # The largest tensors go first, while there is the most room for their unpacked copies.
    embedding, inputs = torch.empty(0), None
    head: Weight = embedding
    if not shard.rank:
        shape = config.vocab_size, hidden
        head = embedding = kernels.pack(widened(read("model.embed_tokens.weight", shape)))
        # On a CPU, a small model's step may spend half its time in reading a 16-bit head.
        head_format: Format | None = "int8" if format and kernels.device.type == "cpu" else None
        if config.generates and (head_format or not config.tied_embeddings):
            head = kernels.pack(quantise(read(config.head_name, shape), head_format, kernels))
        if config.layer.token_input:
            inputs = TokenInputs.load(
                config.layer, config.num_layers, config.vocab_size, read, kernels
            )
    return Decoder(
        config=_for_rank(config, tp_group),
        kernels=kernels,
        embedding=embedding,
        layers=_load_layers(config, read, kernels, shard, format),
        final_norm=norm("model.norm.weight", hidden, config.vocabulary.norm_offset).load(
            read, kernels, WHOLE
        ),
        head=head,
        ropes=config.rope_tables(max_context, kernels.device),
        token_inputs=inputs,
        tp_group=tp_group,
    )


def _load_layers(
    config: ModelConfig, read: WeightSource, k: Kernels, shard: Shard, format: Format | None
) -> list[Layer]:
    def read_in(number: int, name: str, shape: Shape) -> Weight:
        return read(f"model.layers.{number}.{name}", shape)

    return [
        Layer.load(x, partial(read_in, i), k, shard, format) for i, x in enumerate(config.layers)
    ]


def _for_rank(config: ModelConfig, tp_group: TensorParallelGroup | None) -> ModelConfig:
    if not tp_group:
        return config
    config.check_ranks(tp_group.shard.num_ranks)
    return replace(config, layers=tuple(x.for_shard(tp_group.shard) for x in config.layers))


def context_limit(config: ModelConfig, options: EngineOptions) -> int:
    if options.max_context and options.max_context > config.max_positions:
        raise SetupError(
            f"max_context {options.max_context} is over the model's own, {config.max_positions}"
        )
    return options.max_context or config.usual_context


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
    otherwise = torch.float32 if config.family.overflows_float16 else torch.float16
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else otherwise
    if dtype != config.dtype:
        logger.warning(
            "computing in %s, although the checkpoint is %s; the dtype setting overrides this",
            *(dtype, config.dtype),
        )
    return dtype
