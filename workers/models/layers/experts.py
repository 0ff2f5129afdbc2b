"""Loads a layer's experts. Each rank holds some of every expert's columns."""

import torch.nn.functional as F
from torch import Tensor

from volery.kernels.interface import EXPERT_WIDTH_STEP
from volery.kernels.reference import Kernels
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers.spec import ExpertsSpec
from volery.workers.models.layers.stored import Shape, WeightSource

# ExpertWeights' first four fields, as a Layer names them.
NAMES = "experts_gate_up", "experts_down", "experts_gate_up_bias", "experts_down_bias"


def stored_shapes(e: ExpertsSpec, hidden: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for name, rows, columns in (("gate_up", 2 * e.width, hidden), ("down", hidden, e.width)):
        matrix = (columns, rows) if e.interleaved else (rows, columns)
        shapes[f"mlp.experts.{name}_proj"] = (e.count, *matrix)
        if e.bias:
            shapes[f"mlp.experts.{name}_proj_bias"] = (e.count, rows)
    return shapes


def load(
    e: ExpertsSpec, hidden: int, read: WeightSource, k: Kernels, shard: Shard
) -> dict[str, Tensor]:
    shapes, own = stored_shapes(e, hidden), shard.of(e.width)
    padding = -shard.size(e.width) % EXPERT_WIDTH_STEP  # columns of zeros add nothing

    def stored(name: str) -> Tensor:
        """[experts, out, in], where a bias has one `in`."""
        tensor = read(f"mlp.experts.{name}", shapes[f"mlp.experts.{name}"])
        return tensor[..., None] if tensor.dim() == 2 else tensor.mT if e.interleaved else tensor

    def gate_up(name: str) -> Tensor:
        rows = stored(name)
        halves = (
            rows.unflatten(1, (-1, 2)).transpose(1, 2)
            if e.interleaved
            else rows.unflatten(1, (2, -1))
        )
        return F.pad(halves[:, :, own], (0, 0, 0, padding)).flatten(1, 2)

    tensors = [
        k.pack(gate_up("gate_up_proj").contiguous()),
        k.pack(F.pad(stored("down_proj")[:, :, own], (0, padding)).contiguous()),
    ]
    if e.bias:  # the ranks' results are summed, so one of them adds the last
        biases = gate_up("gate_up_proj_bias"), stored("down_proj_bias") * (shard.rank == 0)
        tensors += [x[..., 0].to(k.device, k.dtype).contiguous() for x in biases]
    return dict(zip(NAMES, tensors, strict=False))
