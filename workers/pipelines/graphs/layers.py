"""The decoder, cut into the pieces that are compiled: the embedding, and one layer."""

from torch import Tensor

from volery.kernels.reference import Kernels, PagedBatch
from volery.workers.models.config import LayerShape
from volery.workers.models.decoder import LayerWeights, decoder_layer


def embed(k: Kernels, *, token_ids: Tensor, embedding: Tensor) -> tuple[Tensor]:
    return (k.embed(token_ids, embedding),)


def layer(
    k: Kernels, config: LayerShape, *, x: Tensor, cache: Tensor, rope: Tensor, **named: Tensor
) -> tuple[Tensor]:
    """`named` are the fields of LayerWeights and PagedBatch, less those that are None, and
    perhaps `rows`."""
    weights = LayerWeights._make(map(named.get, LayerWeights._fields))
    batch = PagedBatch._make(map(named.get, PagedBatch._fields))
    return (decoder_layer(k, config, x, weights, cache, batch, rope, named.get("rows")),)


def prefill_layer(
    k: Kernels,
    config: LayerShape,
    *,
    cache: Tensor,
    opening: Tensor,
    opening_targets: Tensor,
    **named: Tensor,
) -> tuple[Tensor]:
    """A layer that first copies the KV of the template's opening to each request's first blocks.

    opening is [2, blocks, ...], and opening_targets is [R, blocks]. Since each request has its
    own copy, it can part from the opening at any token, and all layers can share one cache.
    """
    cache[:, opening_targets] = opening[:, None]
    return layer(k, config, cache=cache, **named)
