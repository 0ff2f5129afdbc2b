"""Arithmetic on lists of numbers. `columns` are [R, bound], or [R, 1] for a single number."""

import torch
from torch import Tensor


def weighted_sum(*, weights: Tensor, **columns: Tensor) -> tuple[Tensor]:
    """The last of `weights` is the bias."""
    total = weights[-1]
    for i, column in enumerate(columns.values()):
        total = total + weights[i] * column
    return (total,)


def top_k(count: int, *, scores: Tensor, **columns: Tensor) -> tuple[Tensor, ...]:
    """Returns the places of the best scores, then each list at those places. Ties keep order."""
    keys = torch.where(scores.isnan(), -torch.inf, scores)
    places = keys.sort(dim=1, descending=True, stable=True).indices[:, :count].contiguous()
    return places, *(column.gather(1, places) for column in (scores, *columns.values()))
