"""Loads a layer's experts. Each rank holds some of every expert's columns."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from volery.kernels.interface import EXPERT_WIDTH_STEP, ExpertWeights
from volery.kernels.quantised import (
    Format,
    Quantised,
    Weight,
    as_tensors,
    from_tensors,
    map_rows,
    widened,
)
from volery.kernels.reference import Kernels
from volery.protos.api.errors import SetupError
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers.quantise import quantise
from volery.workers.models.layers.spec import ExpertsSpec
from volery.workers.models.layers.stored import Shape, WeightSource, own_columns

MATRICES = "experts_gate_up", "experts_down"  # with these begin their tensors' names in a Layer


def weights_in(plain: Mapping[str, Tensor]) -> ExpertWeights:
    gate_up, down = (from_tensors(name, plain) for name in MATRICES)
    first, second = (plain.get(f"{name}_bias") for name in MATRICES)
    return ExpertWeights(gate_up, down, first, second, plain.get("expert_scales"))


def stored_shapes(e: ExpertsSpec, hidden: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for name, rows, columns in (("gate_up", 2 * e.width, hidden), ("down", hidden, e.width)):
        matrix = (columns, rows) if e.interleaved else (rows, columns)
        shapes[f"mlp.experts.{name}_proj"] = (e.count, *matrix)
        if e.bias:
            shapes[f"mlp.experts.{name}_proj_bias"] = (e.count, rows)
    return shapes


def load(
    e: ExpertsSpec, hidden: int, read: WeightSource, k: Kernels, shard: Shard, format: Format | None
) -> dict[str, Tensor]:
    shapes, own = stored_shapes(e, hidden), shard.in_groups(e.width)
    padding = -(own.stop - own.start) % EXPERT_WIDTH_STEP  # columns of zeros add nothing

    def stored(name: str, depth: int) -> Weight:
        """[experts, out, depth], where a bias has a depth of one."""
        weight = read(name := f"mlp.experts.{name}", shapes[name])
        if not isinstance(weight, Quantised):
            return (
                weight[..., None] if weight.dim() == 2 else weight.mT if e.interleaved else weight
            )
        if weight.shape[-1] != depth:
            raise SetupError(f"{name} is quantised along its outputs, which is not supported")
        return weight

    def gate_then_up(rows: Tensor) -> Tensor:
        halves = (
            rows.unflatten(1, (-1, 2)).transpose(1, 2)
            if e.interleaved
            else rows.unflatten(1, (2, -1))
        )
        return F.pad(halves[:, :, own], (0, 0, 0, padding)).flatten(1, 2)

    def packed(name: str, weight: Weight) -> dict[str, Tensor]:
        return as_tensors(name, k.pack(quantise(weight, format, k)))

    tensors = packed("experts_gate_up", map_rows(stored("gate_up_proj", hidden), gate_then_up))
    tensors |= packed(
        "experts_down", own_columns("experts", stored("down_proj", e.width), own, padding)
    )
    if e.bias:  # the ranks' results are summed, so one of them adds the last
        first, second = (widened(stored(f"{x}_proj_bias", 1)) for x in ("gate_up", "down"))
        for name, bias in zip(
            MATRICES, (gate_then_up(first), second * (shard.rank == 0)), strict=True
        ):
            tensors[f"{name}_bias"] = bias[..., 0].to(k.device, k.dtype).contiguous()
    return tensors
