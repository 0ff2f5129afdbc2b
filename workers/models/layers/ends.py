"""From token ids to the first layer's input, and from the last layer's output to logits."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from volery.kernels.quantised import Weight
from volery.kernels.reference import Kernels
from volery.workers.models.layers.spec import VocabularySpec


def embed(k: Kernels, spec: VocabularySpec, token_ids: Tensor, table: Tensor) -> Tensor:
    """[T] -> [T, hidden]."""
    x = k.embed(token_ids, table)
    return x if spec.embedding_scale == 1 else x * spec.embedding_scale


def embed_for_encoder(
    k: Kernels, spec: VocabularySpec, ids: Mapping[str, Tensor], ends: Mapping[str, Tensor]
) -> Tensor:
    """`ids` has the [T] rows of each table: tokens, positions and types. `ends` is an Encoder's."""
    x = F.embedding(ids["tokens"], ends["embed_tokens_weight"]).to(k.dtype) * spec.embedding_scale
    for table in ("positions", "types"):
        if (weight := ends.get(f"embed_{table}_weight")) is not None:
            x = x + F.embedding(ids[table], weight)
    if not spec.embedding_norm:
        return x
    return k.layer_norm(x, None, ends["embed_norm_weight"], ends.get("embed_norm_bias"), spec.eps)


def final_norm(k: Kernels, spec: VocabularySpec, x: Tensor, ends: Mapping[str, Tensor]) -> Tensor:
    if not spec.final_norm:
        return x
    if spec.norm == "rms":
        return k.rms_norm(x, ends["norm_weight"], spec.eps)
    return k.layer_norm(x, None, ends["norm_weight"], ends.get("norm_bias"), spec.eps)


def lm_logits(k: Kernels, spec: VocabularySpec, x: Tensor, norm: Tensor, head: Weight) -> Tensor:
    """[R, hidden] -> float32 [R, vocabulary]."""
    logits = k.logits(k.rms_norm(x, norm, spec.eps), head, spec.size)
    if spec.logit_cap:
        return logits.div_(spec.logit_divisor * spec.logit_cap).tanh_().mul_(spec.logit_cap)
    return logits if spec.logit_divisor == 1 else logits / spec.logit_divisor
