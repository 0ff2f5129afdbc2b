"""Builds a decoder from tensors under transformers' names."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from volery.kernels.reference import Kernels
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.models.config import ModelConfig
from volery.workers.models.decoder import Decoder, LayerWeights
from volery.workers.models.layers.rope import rope_table
from volery.workers.models.tensors import StoredTensors

# Gives the tensor of a transformers name, which must have this shape.
WeightSource = Callable[[str, tuple[int, ...]], Tensor]


def checkpoint_weights(folder: Path) -> WeightSource:
    return StoredTensors(folder).read


def build_decoder(
    config: ModelConfig,
    read: WeightSource,
    kernels: Kernels,
    max_context: int,
    tp_group: TensorParallelGroup | None = None,
) -> Decoder:
    hidden, inner = config.hidden, config.intermediate
    q_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def vector(tensor: Tensor) -> Tensor:
        return tensor.to(kernels.device, kernels.dtype, copy=True)

    def fused(prefix: str, depth: int, bias: bool, **widths: int) -> tuple[Tensor, Tensor | None]:
        """Projections that share an input, as one matrix and one bias."""
        parts = {f"{prefix}.{name}_proj": width for name, width in widths.items()}
        matrix = kernels.pack(
            torch.cat([read(f"{p}.weight", (n, depth)) for p, n in parts.items()])
        )
        if not bias:
            return matrix, None
        return matrix, vector(torch.cat([read(f"{p}.bias", (n,)) for p, n in parts.items()]))

    def layer(prefix: str) -> LayerWeights:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        qk_norm = None
        if config.qk_norm:
            norms = [read(f"{attention}.{x}_norm.weight", (config.head_dim,)) for x in "qk"]
            qk_norm = vector(torch.stack(norms))
        return LayerWeights(
            vector(read(f"{prefix}.input_layernorm.weight", (hidden,))),
            *fused(attention, hidden, config.qkv_bias, q=q_width, k=kv_width, v=kv_width),
            qk_norm,
            *fused(attention, q_width, config.output_bias, o=hidden),
            vector(read(f"{prefix}.post_attention_layernorm.weight", (hidden,))),
            *fused(mlp, hidden, config.mlp_bias, gate=inner, up=inner),
            *fused(mlp, inner, config.mlp_bias, down=hidden),
        )

    # The largest tensors go first, while there is the most room for their unpacked copies.
    table = (config.vocab_size, hidden)
    embedding = head = torch.empty(0)
    if not (tp_group and tp_group.rank):
        embedding = head = kernels.pack(read("model.embed_tokens.weight", table))
        if config.generates and not config.tied_embeddings:
            head = kernels.pack(read("lm_head.weight", table))
    return Decoder(
        config=config,
        kernels=kernels,
        embedding=embedding,
        layers=[layer(f"model.layers.{i}") for i in range(config.layers)],
        final_norm=vector(read("model.norm.weight", (hidden,))),
        head=head,
        rope=rope_table(config.rope, config.head_dim, max_context).to(kernels.device),
        tp_group=tp_group,
    )
