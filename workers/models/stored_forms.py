"""A tensor in a checkpoint's files: stored as it is, or in pieces that are put together at load."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from volery.protos.api.errors import SetupError
from volery.workers.models.layers.stored import Shape

_ROWS_COMPARED = 4096  # at once, which bounds the memory for converting them
_ONE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,6})\.(gate|up|down)_proj\.weight")
_E2M1 = [
    sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)
]  # by their 4 bits


class Stored(NamedTuple):
    file: Path
    name: str
    shape: Shape
    dtype: str  # as safetensors spells it
    make: Callable[[], Tensor] | None = None  # if it is in pieces

    def load(self) -> Tensor:
        if self.make:
            return self.make()
        # Mapped anew for each tensor, so that the pages of those already packed are let go.
        with safe_open(self.file, "pt") as tensors:
            tensor = tensors.get_tensor(self.name)
        return tensor if self.dtype in ("F32", "BF16", "F16", "U8") else tensor.float()

    def equals(self, other: "Stored") -> bool:
        if self.shape != other.shape:
            return False
        parts = (torch.atleast_1d(x.load()).split(_ROWS_COMPARED) for x in (self, other))
        return all(torch.equal(a.float(), b.float()) for a, b in zip(*parts, strict=True))


def join_experts(copies: dict[str, list[Stored]]) -> None:
    """Replace experts that are stored one by one, or in MXFP4, by the stacks that they make.

    A piece that is stored twice stays, and so is reported as unused.
    """
    stacks: dict[str, dict[tuple[int, bool], Stored]] = defaultdict(dict)
    for name in [name for name, found in copies.items() if len(found) == 1]:
        if match := _ONE_EXPERT.fullmatch(name):
            stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"
            stacks[stack][int(match[2]), match[3] == "up"] = copies.pop(name)[0]
        elif (stem := name.removesuffix("_blocks")) != name and f"{stem}_scales" in copies:
            widened = _mxfp4(copies.pop(name)[0], copies.pop(f"{stem}_scales")[0])
            copies.setdefault(stem, []).append(widened)
    for name, pieces in stacks.items():
        copies.setdefault(name, []).append(_stack(name, pieces))


def _stack(name: str, pieces: dict[tuple[int, bool], Stored]) -> Stored:
    halves = (False, True) if name.endswith("gate_up_proj") else (False,)
    count, first = max(pieces)[0] + 1, pieces[min(pieces)]
    ordered = []
    for expert in range(count):
        for half in halves:
            if not (piece := pieces.get((expert, half))):
                raise SetupError(
                    f"the checkpoint in {first.file.parent} lacks expert {expert} of {name}"
                )
            if (piece.shape, piece.dtype) != (first.shape, first.dtype) or len(piece.shape) != 2:
                raise SetupError(
                    f"{piece.name} has shape {piece.shape} and type {piece.dtype}, unlike its like"
                )
            ordered.append(piece)
    shape = count, len(halves) * first.shape[0], first.shape[1]
    return first._replace(
        name=name, shape=shape, make=lambda: torch.stack([x.load() for x in ordered]).view(shape)
    )


def _mxfp4(blocks: Stored, scales: Stored) -> Stored:
    """[experts, out, in / 32, 16] bytes of two numbers each, and a power of two for each 32."""
    if (blocks.dtype, scales.dtype, len(scales.shape)) != ("U8", "U8", 3) or blocks.shape != (
        *scales.shape,
        16,
    ):
        raise SetupError(f"{blocks.name} and {scales.name} are not MXFP4")
    count, rows, groups = scales.shape
    return blocks._replace(
        shape=(count, 32 * groups, rows), dtype="BF16", make=partial(_widen, blocks, scales)
    )


def _widen(blocks: Stored, scales: Stored) -> Tensor:
    """bfloat16 holds every value exactly."""
    numbers = torch.tensor(_E2M1, dtype=torch.bfloat16)
    pairs = torch.stack(
        [numbers.repeat(16), numbers.repeat_interleave(16)], dim=1
    )  # low bits first
    out = torch.empty(*blocks.shape, 2, dtype=torch.bfloat16)
    for expert, codes, powers in zip(out, blocks.load(), scales.load(), strict=True):
        torch.mul(pairs[codes.int()], torch.exp2(powers - 127.0)[..., None, None], out=expert)
    return out.flatten(2).mT
