"""The forward pass. T is the number of tokens in a packed batch."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.reference import Fp8, Kernels, PagedBatch, to_fp8
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.models.config import LayerShape, ModelConfig


class LayerWeights(NamedTuple):
    """Matrices are in the kernels' packed form. What a family lacks is None."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    qk_norm: Tensor | None
    output: Tensor
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    qkv_scales: Tensor | None = None  # a matrix that has scales is in FP8
    output_scales: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


def decoder_layer(
    k: Kernels,
    config: LayerShape,
    x: Tensor,
    w: LayerWeights,
    cache: Tensor,
    batch: PagedBatch,
    rope: Tensor,
    rows: Tensor | None = None,
    tp_group: TensorParallelGroup | None = None,
) -> Tensor:
    """[T, hidden] -> [T, hidden], writing the tokens' keys and values into `cache`.

    The weights are inputs, so one exported graph serves every layer. In the last layer, `rows`
    may name the only tokens whose result is wanted.
    """

    def add_projection(x: Tensor, inner: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In a gang, each rank has a part of the product, and rank 0 adds the rest."""
        x = k.linear(
            inner, weight, config.hidden, None if tp_group and tp_group.rank else _plus(x, bias)
        )
        if tp_group:
            tp_group.all_reduce(x)
        return x

    if w.qkv_scales is None:
        normed = k.rms_norm(x, w.attention_norm, config.eps)
        qkv = k.linear(normed, w.qkv, config.qkv_width, w.qkv_bias)
    else:
        rounded = k.rms_norm_fp8(x, w.attention_norm, config.eps)
        qkv = k.linear_fp8(rounded, Fp8(w.qkv, w.qkv_scales), w.qkv_bias)
    q = k.rope_store(qkv, cache, batch, rope, w.qk_norm, config.eps)  # [T, heads, head_dim]
    attended = k.attention(q, cache, batch).flatten(1)
    if rows is not None:
        x, attended = x[rows], attended[rows]
    if w.output_scales is None:
        x = add_projection(x, attended, w.output, w.output_bias)
    else:
        weight = Fp8(w.output, w.output_scales)
        x = k.linear_fp8(k.to_fp8(attended), weight, _plus(x, w.output_bias))

    if w.gate_up_scales is not None and w.down_scales is not None:
        rounded = k.rms_norm_fp8(x, w.mlp_norm, config.eps)
        gate_up = k.linear_fp8(rounded, Fp8(w.gate_up, w.gate_up_scales), w.gate_up_bias)
        weight = Fp8(w.down, w.down_scales)
        return k.linear_fp8(k.silu_mul_fp8(gate_up), weight, _plus(x, w.down_bias))
    normed = k.rms_norm(x, w.mlp_norm, config.eps)
    inner = k.gated_linear(normed, w.gate_up, config.intermediate, w.gate_up_bias)
    return add_projection(x, inner, w.down, w.down_bias)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@dataclass(frozen=True, eq=False)
class Decoder:
    config: ModelConfig
    kernels: Kernels
    embedding: Tensor
    layers: list[LayerWeights]
    final_norm: Tensor
    head: Tensor  # the same tensor as `embedding` if they are tied; unused unless it generates
    rope: Tensor
    tp_group: TensorParallelGroup | None = (
        None  # with one, this is a rank's slice; only rank 0 has embedding and head
    )

    def forward(self, token_ids: Tensor, batch: PagedBatch, caches: list[Tensor]) -> Tensor:
        """[T] -> [T, hidden], before the final norm."""
        k, tp_group = self.kernels, self.tp_group
        if tp_group and tp_group.rank:
            x = self.final_norm.new_empty(len(token_ids), self.config.hidden)
        else:
            x = k.embed(token_ids, self.embedding)
        if tp_group:
            tp_group.broadcast(x)
        elif isinstance(k, CpuKernels) and self.layers[0].down_scales is None:
            return k.layers(x, self._all_weights, caches, batch, self.rope, self.config.eps)
        batch = k.plan_attention(batch, self.config.kv_heads)
        for weights, cache in zip(self.layers, caches, strict=True):
            x = decoder_layer(
                k, self.config, x, weights, cache, batch, self.rope, tp_group=tp_group
            )
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[R, hidden] -> float32 [R, vocab]. Pass only the rows that are needed."""
        normed = self.kernels.rms_norm(hidden, self.final_norm, self.config.eps)
        return self.kernels.logits(normed, self.head, self.config.vocab_size)

    def new_caches(
        self, num_blocks: int, block_size: int, layers: int = 0, dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """KV caches, by default one a layer. None is cleared: no kernel uses an unwritten slot."""
        shape = (2, num_blocks, self.config.kv_heads, block_size, self.config.head_dim)
        k = self.kernels
        return [
            torch.empty(shape, dtype=dtype or k.dtype, device=k.device)
            for _ in range(layers or len(self.layers))
        ]

    def with_fp8(self, *matrices: str) -> "Decoder":
        """A decoder with its own copy of the named matrices of each layer, scaled row by row.

        It shares all other weights.
        """
        k, c = self.kernels, self.config
        rows = {
            "qkv": c.qkv_width,
            "output": c.hidden,
            "gate_up": 2 * c.intermediate,
            "down": c.hidden,
        }

        def quantise(w: LayerWeights) -> LayerWeights:
            changes = {}
            for name in matrices:
                matrix = k.embed(torch.arange(rows[name], device=k.device), getattr(w, name))
                changes[name], changes[f"{name}_scales"] = to_fp8(matrix)
            return w._replace(**changes)

        return replace(self, layers=list(map(quantise, self.layers)))

    @cached_property
    def _all_weights(self) -> list[Tensor | None]:
        names = [name for name in LayerWeights._fields if not name.endswith("_scales")]
        return [getattr(layer, name) for layer in self.layers for name in names]

    @property
    def kv_bytes_per_token(self) -> int:
        c = self.config
        return 2 * c.layers * c.kv_heads * c.head_dim * self.kernels.dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        tensors = [self.embedding, self.head, self.final_norm, *sum(self.layers, ())]
        return sum({id(t): t.nbytes for t in tensors if t is not None}.values())
