"""Gemma 4's per-layer embeddings: each layer gets a small input of its own for each token."""

from typing import NamedTuple, Self

from torch import Tensor

from volery.kernels.quantised import widened
from volery.kernels.reference import Kernels
from volery.workers.distributed.shards import WHOLE
from volery.workers.models.layers.linear import Linear
from volery.workers.models.layers.spec import LayerSpec
from volery.workers.models.layers.stored import LinearSpec, Shape, WeightSource, norm, whole


class TokenInputs(NamedTuple):
    table: Tensor
    projection: Linear
    norm: Tensor

    def __call__(self, k: Kernels, token_ids: Tensor, embedded: Tensor, eps: float) -> Tensor:
        """[layers, T, width]: a row of the table, mixed with a projection of the embedding."""
        width = len(self.norm)
        projected = (
            self.projection(k, embedded).unflatten(1, (-1, width)) / embedded.shape[1] ** 0.5
        )
        own = k.embed(token_ids, self.table).view(projected.shape) * width**0.5
        return ((k.rms_norm(projected, self.norm, eps) + own) / 2**0.5).transpose(0, 1).contiguous()

    @staticmethod
    def stored_shapes(layer: LayerSpec, num_layers: int, vocab_size: int) -> dict[str, Shape]:
        table, projection = _linears(layer, num_layers, vocab_size, "")
        return table.stored_shapes() | projection.stored_shapes() | {_NORM: (layer.token_input,)}

    @classmethod
    def load(
        cls, layer: LayerSpec, num_layers: int, vocab_size: int, read: WeightSource, k: Kernels
    ) -> Self:
        table, projection = _linears(layer, num_layers, vocab_size, "model.")
        return cls(
            k.pack(widened(table.parts[0].read(read, ".weight", (table.columns,), None))),
            Linear.load(projection, read, k),
            norm(f"model.{_NORM}", layer.token_input).load(read, k, WHOLE),
        )


_NORM = "per_layer_projection_norm.weight"


def _linears(layer: LayerSpec, num_layers: int, vocab_size: int, prefix: str) -> list[LinearSpec]:
    width = num_layers * layer.token_input
    return [
        LinearSpec((whole(f"{prefix}embed_tokens_per_layer", vocab_size),), width),
        LinearSpec((whole(f"{prefix}per_layer_model_projection", width),), layer.hidden),
    ]
