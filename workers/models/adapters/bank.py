"""Adapters on the device: in slots that a batch mixes, or one that is a part of a network."""

from dataclasses import replace
from typing import TypeVar

import torch

from volery.kernels.interface import LORA_RANK_STEP, Lora
from volery.kernels.reference import Kernels
from volery.protos.api.errors import SetupError
from volery.workers.models.adapters.files import AdapterWeights, Factors
from volery.workers.models.layers import contents
from volery.workers.models.layers.linear import FixedDelta
from volery.workers.models.layers.stored import LinearSpec
from volery.workers.models.network import Network

N = TypeVar("N", bound=Network)


class AdapterBank:
    """Its tensors never move, so CUDA graphs and traces hold whichever adapters come.

    Only as much of a slot is written and read as its adapter's ranks need.
    """

    def __init__(self, network: Network, slots: int, max_rank: int) -> None:
        k, rank = network.kernels, _padded(max_rank)
        self.rank = rank

        def empty(x: LinearSpec) -> Lora:
            return Lora(
                torch.empty(slots, len(x.parts), rank, x.columns, dtype=k.dtype, device=k.device),
                torch.empty(slots, rank, x.rows, dtype=k.dtype, device=k.device),
                torch.zeros(slots, len(x.parts), dtype=torch.int32, device=k.device),
                tuple(part.rows for part in x.parts),
            )

        self._held: dict[int, AdapterWeights] = {}  # so that none of them is read again
        try:
            self.layers = [
                {name: empty(x) for name, x in contents.linears(layer.spec).items()}
                for layer in network.layers
            ]
        except RuntimeError as error:
            sizes = f"max_loras {slots} and max_lora_rank {max_rank}"
            raise SetupError(f"there is no memory for {sizes}; lower them") from error

    def load(self, slot: int, weights: AdapterWeights) -> None:
        """It does not wait for the device."""
        self._held[slot] = weights
        for loras, layer in zip(self.layers, weights.layers, strict=True):
            for name, parts in layer.items():
                lora = loras[name]
                ranks = [_padded(len(x.down)) if x else 0 for x in parts]
                lora.ranks[slot].copy_(torch.tensor(ranks, dtype=torch.int32), non_blocking=True)
                places = zip(lora.down[slot], lora.up[slot].split(lora.widths, 1), strict=True)
                for place, factors, rank in zip(places, parts, ranks, strict=True):
                    for target, factor in zip(place, factors or (), strict=False):
                        target[: len(factor)].copy_(factor, non_blocking=True)
                        target[len(factor) : rank].zero_()


def with_adapter(network: N, weights: AdapterWeights) -> N:
    """It shares the network's own weights. Layers of one kind stay of one shape, and so can share
    a compiled graph."""
    adapted = {name for layer in weights.layers for name, parts in layer.items() if any(parts)}
    layers = []
    for layer, own in zip(network.layers, weights.layers, strict=True):
        deltas = {
            name: _fixed(network.kernels, spec, own[name], _padded(weights.rank, 8))
            for name, spec in contents.linears(layer.spec).items()
            if name in adapted
        }
        layers.append(layer.with_deltas(deltas))
    return replace(network, layers=layers, adapter=weights.digest)


def _fixed(k: Kernels, spec: LinearSpec, parts: list[Factors | None], rank: int) -> FixedDelta:
    down, ups = torch.zeros(len(parts), rank, spec.columns), []
    for i, (part, factors) in enumerate(zip(spec.parts, parts, strict=True)):
        ups.append(up := torch.zeros(part.rows, rank))
        if factors:
            down[i, : len(factors.down)], up.T[: len(factors.down)] = factors
    return FixedDelta(k.pack(down.flatten(0, 1)), k.pack(torch.block_diag(*ups)))


def _padded(rank: int, step: int = LORA_RANK_STEP) -> int:
    return -(-rank // step) * step
