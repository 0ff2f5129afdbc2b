"""From the last layer's states to scores and embeddings. Heads compute in float32.

x is [P, hidden], each prompt's last token, except in mean pooling.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.reference import Kernels


def score_head(
    k: Kernels,
    eps: float,
    activation: str | None,
    output: str,
    label: int,
    *,
    x: Tensor,
    final_norm: Tensor,
    places: Tensor,
    **layers: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns every label's score, [P, labels], and that of `label` as each request's list.

    `layers` are weight0, bias0, weight1 and so on. places is [R, bound]: prompt numbers, or -1.
    """
    y = k.rms_norm(x, final_norm, eps).float()
    for i in range(len(layers) // 2):
        if i and activation:
            y = getattr(F, activation)(y)
        y = F.linear(y, layers[f"weight{i}"], layers[f"bias{i}"])
    alone = y.shape[1] == 1  # one logit is the log-odds of its label
    if output == "sigmoid" or (output == "probability" and alone):
        y = y.sigmoid()
    elif output == "probability":
        y = y.softmax(1)
    elif output == "log_probability":
        y = F.logsigmoid(y) if alone else y.log_softmax(1)
    return y, torch.where(places >= 0, y[places.clamp(min=0), label].double(), torch.nan)


def last_pooling(
    k: Kernels, eps: float, normalize: bool, *, x: Tensor, final_norm: Tensor
) -> tuple[Tensor]:
    vectors = k.rms_norm(x, final_norm, eps).float()
    return (F.normalize(vectors) if normalize else vectors,)


def mean_pooling(
    k: Kernels,
    eps: float,
    normalize: bool,
    *,
    x: Tensor,
    final_norm: Tensor,
    owners: Tensor,
    prompt_sizes: Tensor,
    opening_sums: Tensor,
) -> tuple[Tensor]:
    """A prompt's sum has three parts: the opening, its request's shared tokens, and its own.

    owners is [T]: a token's prompt p, or P + p if it is shared and p is the request's first, or 2P
    if it is padding.
    prompt_sizes is [P, 3]: that first prompt, the tokens taken from the opening, and the length.
    """
    states = k.rms_norm(x, final_norm, eps).float()
    count = prompt_sizes.shape[0]
    sums = states.new_zeros(2 * count + 1, states.shape[1]).index_add(0, owners, states)
    first, reused, length = prompt_sizes.unbind(1)
    vectors = (opening_sums[reused] + sums[count + first] + sums[:count]) / length[:, None]
    return (F.normalize(vectors) if normalize else vectors,)
