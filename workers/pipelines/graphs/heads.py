"""From the last layer's states to scores and embeddings. Heads compute in float32.

x is [P, hidden], each prompt's pooled token, or else [T, hidden] for mean pooling. `named` has the
final norm's tensors, weight0, bias0, weight1 and so on for the steps that have any, and perhaps
[P, F] `features` and the arguments of `_mean`.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.reference import Kernels
from volery.workers.models.layers.ends import final_norm
from volery.workers.models.layers.spec import VocabularySpec

Steps = tuple[tuple[str, float], ...]  # each HeadStep's kind and eps


def score_head(
    k: Kernels,
    spec: VocabularySpec,
    steps: Steps,
    output: str,
    label: int,
    *,
    x: Tensor,
    places: Tensor,
    **named: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns every label's score and logit, [P, 2, labels], and the score of `label` as each
    request's list. places is [R, bound]: prompt numbers, or -1."""
    y = logits = _head(k, spec, steps, x, named)
    alone = y.shape[1] == 1  # one logit is the log-odds of its label
    if output == "sigmoid" or (output == "probability" and alone):
        y = y.sigmoid()
    elif output == "probability":
        y = y.softmax(1)
    elif output == "log_probability":
        y = F.logsigmoid(y) if alone else y.log_softmax(1)
    listed = torch.where(places >= 0, y[places.clamp(min=0), label].double(), torch.nan)
    return torch.stack([y, logits], 1), listed


def embedding_head(
    k: Kernels, spec: VocabularySpec, steps: Steps, *, x: Tensor, **named: Tensor
) -> tuple[Tensor]:
    return (_head(k, spec, steps, x, named).clone(),)  # a graph may not return its input


def _head(
    k: Kernels, spec: VocabularySpec, steps: Steps, x: Tensor, named: Mapping[str, Tensor]
) -> Tensor:
    y = final_norm(k, spec, x, named).float()
    if "owners" in named:
        y = _mean(y, named["owners"], named["prompt_sizes"], named["opening_sums"])
    if "features" in named:
        y = torch.cat([y, named["features"]], 1)
    for i, (kind, eps) in enumerate(steps):
        if kind == "linear":
            y = F.linear(y, named[f"weight{i}"], named.get(f"bias{i}"))
        elif kind == "layer_norm":
            y = F.layer_norm(y, y.shape[1:], named[f"weight{i}"], named.get(f"bias{i}"), eps)
        else:
            y = getattr(F, kind)(y)
    return y


def _mean(states: Tensor, owners: Tensor, prompt_sizes: Tensor, opening_sums: Tensor) -> Tensor:
    """A prompt's sum has three parts: the opening, its request's shared tokens, and its own.

    owners is [T]: a token's prompt p, or P + p if it is shared and p is the request's first, or 2P
    if it is padding.
    prompt_sizes is [P, 3]: that first prompt, the tokens taken from the opening, and the length.
    """
    count = prompt_sizes.shape[0]
    sums = states.new_zeros(2 * count + 1, states.shape[1]).index_add(0, owners, states)
    first, reused, length = prompt_sizes.unbind(1)
    return (opening_sums[reused] + sums[count + first] + sums[:count]) / length[:, None]
