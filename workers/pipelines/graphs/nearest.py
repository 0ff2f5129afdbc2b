"""Exact search by inner product."""

import torch
import torch.nn.functional as F
from torch import Tensor


def nearest(
    count: int,
    cosine: bool,
    *,
    queries: Tensor,
    base: Tensor,
    base_inverse_norms: Tensor,
    base_allowed: Tensor,
    added: Tensor,
    added_inverse_norms: Tensor,
    added_allowed: Tensor,
) -> tuple[Tensor, Tensor]:
    """The [R, count] best scores and their places, in the two segments of a Vectors.

    Where fewer are allowed, the rest of the scores are minus infinity.
    """

    def scores(vectors: Tensor, inverse_norms: Tensor, allowed: Tensor) -> Tensor:
        products = (F.normalize(queries) if cosine else queries) @ vectors.T
        return torch.where(allowed, products * inverse_norms if cosine else products, -torch.inf)

    segments = [
        scores(base, base_inverse_norms, base_allowed),
        scores(added, added_inverse_norms, added_allowed),
        queries.new_full((queries.shape[0], count), -torch.inf),
    ]
    best, places = torch.cat(segments, 1).topk(count)
    return best, places
