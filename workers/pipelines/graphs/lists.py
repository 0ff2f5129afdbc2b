"""Arithmetic on lists of numbers. All sizes are free, so each function is compiled only once.

A node's own inputs have a row for each request. A list that a model has made may have more.
"""

import torch
from torch import Tensor


def add_term(*, total: Tensor, term: Tensor, places: Tensor, weight: Tensor) -> tuple[Tensor]:
    """places is [R, bound], like `total`: where each entry's number is in its row of `term`."""
    return (total + weight * _pick(term, places),)


def top_k(*, scores: Tensor, ranks: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the places of the scores of these [R, k] ranks, and `carried` at those places.

    Ties keep their order.
    """
    keys = torch.where(scores.isnan(), -torch.inf, scores)
    places = _pick(keys.sort(dim=1, descending=True, stable=True).indices, ranks)
    return places, _pick(carried, places)


def _pick(rows: Tensor, places: Tensor) -> Tensor:
    return rows[torch.arange(places.shape[0], device=rows.device)[:, None], places]
