"""Gated DeltaNet (arXiv 2412.06464) in plain torch, one token at a time.

Each value head keeps a matrix S that maps keys to values. A token lets it decay, moves what it
gives for the token's key part of the way to the token's value, and reads it with the query:

    S <- decay * S        S <- S + k (x) beta * (v - k S)        result = q S
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.interface import DeltaSizes, DeltaWeights, PagedBatch


def mix(
    mixed: Tensor,
    gates: Tensor,
    states: Tensor,
    batch: PagedBatch,
    w: DeltaWeights,
    sizes: DeltaSizes,
    eps: float,
) -> Tensor:
    assert batch.state_slots is not None
    out = mixed.new_empty(len(mixed), sizes.value_width)
    spans, slots = pairwise(batch.query_starts.tolist()), batch.state_slots.tolist()
    for (start, end), slot, length in zip(spans, slots, batch.kv_lens.tolist(), strict=True):
        if start < end:
            state = states[slot].zero_() if length == end - start else states[slot]
            rows = torch.cat([mixed[start:end], gates[start:end]], dim=1).float()
            out[start:end] = _sequence(rows, state, w, sizes, eps)
    return out


def _sequence(mixed: Tensor, state: Tensor, w: DeltaWeights, s: DeltaSizes, eps: float) -> Tensor:
    matrices = state[: s.matrix_floats].view(s.value_heads, s.key_dim, s.value_dim)
    earlier = state[s.matrix_floats :].view(s.taps - 1, s.channels)
    inputs, z, b, a = mixed.split([s.channels, s.value_width, s.value_heads, s.value_heads], dim=1)
    inputs = torch.cat([earlier, inputs])
    earlier.copy_(inputs[len(mixed) :])
    convolved = F.silu((inputs.unfold(0, s.taps, 1) * w.convolution.T).sum(2))

    qk = convolved[:, : -s.value_width].unflatten(1, (2, s.key_heads, s.key_dim))
    qk = qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(s.value_heads // s.key_heads, dim=2)[..., None].unbind(1)
    v = convolved[:, -s.value_width :].unflatten(1, (s.value_heads, s.value_dim))
    decay, beta = torch.exp(-w.decay[0].exp() * F.softplus(a + w.decay[1])), b.sigmoid()
    out = torch.empty_like(v)
    for t in range(len(mixed)):
        matrices *= decay[t, :, None, None]
        change = beta[t, :, None] * (v[t] - (k[t] * matrices).sum(1))
        matrices += k[t] * change[:, None]
        out[t] = (q[t] * matrices).sum(1) / s.key_dim**0.5
    return F.rms_norm(out, [s.value_dim], w.norm, eps).flatten(1) * F.silu(z)
