"""A mixture of experts in plain torch, one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.interface import ExpertWeights, Routing
from volery.kernels.quantised import Weight, map_rows, widened


def route(scores: Tensor, scales: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their float32 shares: [T, top_k] each. It reads nothing on the
    host. Among equal scores the lower number wins."""
    ranked, order = scores.float().sort(dim=1, descending=True, stable=True)
    chosen, counted = order[:, : routing.top_k], routing.top_k if routing.renormalise else None
    shares = ranked[:, :counted].softmax(1)[:, : routing.top_k]
    return chosen, shares if scales is None else shares * scales[chosen]


def mix(x: Tensor, scores: Tensor, w: ExpertWeights, routing: Routing) -> Tensor:
    chosen, shares = route(scores, w.scales, routing)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        first, second = (b if b is None else b[expert] for b in (w.gate_up_bias, w.down_bias))
        gate, up = F.linear(x[tokens], _matrix(w.gate_up, expert, x.dtype), first).chunk(2, dim=1)
        result = F.linear(_activate(gate, up, routing), _matrix(w.down, expert, x.dtype), second)
        out[tokens] += result * shares[tokens, places, None]
    return out.to(x.dtype)


def _matrix(stack: Weight, expert: int, dtype: torch.dtype) -> Tensor:
    return widened(map_rows(stack, lambda x: x[expert])).to(dtype)


def _activate(gate: Tensor, up: Tensor, routing: Routing) -> Tensor:
    if routing.activation == "silu":
        return F.silu(gate) * up
    if routing.activation == "clamped":
        gate, up = gate.clamp(max=routing.limit), up.clamp(-routing.limit, routing.limit)
        return gate * torch.sigmoid(routing.slope * gate) * (up + 1)
    return F.gelu(gate, approximate="none" if routing.activation == "gelu" else "tanh") * up
