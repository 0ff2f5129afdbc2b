"""From token ids to the first layer's input, and from the last layer's output to logits."""

from torch import Tensor

from volery.kernels.reference import Kernels
from volery.workers.models.layers.spec import VocabularySpec


def embed(k: Kernels, spec: VocabularySpec, token_ids: Tensor, table: Tensor) -> Tensor:
    """[T] -> [T, hidden]."""
    x = k.embed(token_ids, table)
    return x if spec.embedding_scale == 1 else x * spec.embedding_scale


def lm_logits(k: Kernels, spec: VocabularySpec, x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    """[R, hidden] -> float32 [R, vocabulary]."""
    logits = k.logits(k.rms_norm(x, norm, spec.eps), head, spec.size)
    return logits if spec.logit_divisor == 1 else logits / spec.logit_divisor
