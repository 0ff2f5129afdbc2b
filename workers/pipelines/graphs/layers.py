"""A model, cut into the pieces that are compiled: the embedding, and one layer."""

from torch import Tensor

from volery.kernels.interface import PagedBatch
from volery.kernels.reference import Kernels
from volery.workers.kv.cache import import_blocks
from volery.workers.models.layers.attention import PagedAttention, TwoWayAttention
from volery.workers.models.layers.ends import embed, embed_for_encoder
from volery.workers.models.layers.layer import Layer
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec


def embedding(
    k: Kernels, spec: VocabularySpec, *, token_ids: Tensor, table: Tensor
) -> tuple[Tensor]:
    return (embed(k, spec, token_ids, table),)


def layer(
    k: Kernels, spec: LayerSpec, *, x: Tensor, cache: Tensor, rope: Tensor, **named: Tensor
) -> tuple[Tensor]:
    """`named` are a Layer's tensors, the fields of PagedBatch that are set, and perhaps
    `rows`."""
    batch = PagedBatch._make(map(named.get, PagedBatch._fields))
    attention = PagedAttention(cache, batch, rope)
    return (Layer.from_tensors(spec, named)(k, x, attention, named.get("rows")),)


def prefill_layer(
    k: Kernels,
    spec: LayerSpec,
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
    import_blocks(cache, opening_targets, opening)
    return layer(k, spec, cache=cache, **named)


def encoder_embedding(
    k: Kernels,
    spec: VocabularySpec,
    *,
    tokens: Tensor,
    positions: Tensor,
    types: Tensor,
    **ends: Tensor,
) -> tuple[Tensor]:
    ids = {"tokens": tokens, "positions": positions, "types": types}
    return (embed_for_encoder(k, spec, ids, ends),)


def encoder_layer(
    k: Kernels, spec: LayerSpec, *, x: Tensor, starts: Tensor, **named: Tensor
) -> tuple[Tensor]:
    """`named` are a Layer's tensors, and perhaps `positions` and `rope`, and `rows`."""
    attention = TwoWayAttention(starts, named.get("positions"), named.get("rope"))
    return (Layer.from_tensors(spec, named)(k, x, attention, named.get("rows")),)
