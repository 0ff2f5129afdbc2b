"""The cases of the sampler's kernels."""

import torch
from torch import Tensor

from volery.kernels.checks.inputs import KernelShape, random
from volery.kernels.interface import PenaltyRows
from volery.kernels.reference import Kernels


def penalize(k: Kernels, shape: KernelShape) -> list[Tensor]:
    logits, width = random(k, 4, shape.vocab, dtype=torch.float32), min(700, shape.vocab)
    ids = random(k, 3, shape.vocab, dtype=torch.float32).argsort()[:, :width].int().contiguous()
    terms = random(k, 3, width, 2, dtype=torch.float32).abs() + 0.5
    columns = torch.tensor([[3, 1], [0, 2], [1, width - 1]], dtype=torch.int32, device=k.device)
    k.penalize(logits, PenaltyRows._make([*columns, width - 1]), ids, terms)
    return [logits]


def score_floor(k: Kernels, shape: KernelShape) -> list[Tensor]:
    """Rows enough for a GPU's search. Some have ties, and some have tokens that are ruled out."""
    scores = 6 * random(k, 16, shape.vocab, dtype=torch.float32)
    scores[4:8], scores[8:12, ::3] = scores[4:8].round(), -torch.inf
    scores[12:] -= scores[12:].amax(1, keepdim=True)
    top_k = torch.tensor([1, 20, 20, shape.vocab] * 4, dtype=torch.int32, device=k.device)
    return [k.score_floor(scores, top_k, torch.tensor([1, 1, 0.9, 0.7] * 4, device=k.device))]


def gumbel_argmax(k: Kernels, shape: KernelShape) -> list[Tensor]:
    scores = random(k, 4, shape.vocab, dtype=torch.float32)
    floor = torch.tensor([-torch.inf, -torch.inf, 0, 1], device=k.device)
    keys = torch.tensor([0, -1, 0x123456789ABCDEF, -0x76543210FEDCBA9], device=k.device)
    return [scores.gather(1, k.gumbel_argmax(scores, floor, keys)[:, None])]
