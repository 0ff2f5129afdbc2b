"""A tensor in a checkpoint's files: stored as it is, or in pieces that are put together at load."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from volery.kernels.quantised import Weight, join_rows, kind_of, map_rows, widened
from volery.protos.api.errors import SetupError
from volery.workers.models.layers.stored import Shape

QUANTISED = "quantised"  # in place of a type
_ROWS_COMPARED = 4096  # at once, which bounds the memory for converting them
_ONE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,6})\.(gate|up|down)_proj\.weight")

Fetch = Callable[["Stored"], Weight]


class Stored(NamedTuple):
    file: Path
    name: str
    shape: Shape
    dtype: str  # as safetensors spells it
    make: Callable[[Fetch], Weight] | None = None  # if it is in pieces

    def load(self) -> Weight:
        """Files are mapped anew each time, so that the pages of what is packed are let go."""
        with fetching() as fetch:
            weight = fetch(self)
        return widened(weight).float() if self.dtype.startswith(("F8", "F64")) else weight

    def equals(self, other: "Stored") -> bool:
        if self.shape != other.shape:
            return False
        parts = (torch.atleast_1d(widened(x.load())).split(_ROWS_COMPARED) for x in (self, other))
        return all(torch.equal(a.float(), b.float()) for a, b in zip(*parts, strict=True))


@contextmanager
def fetching() -> Iterator[Fetch]:
    """Within it each file is opened once, as that parses a header of thousands of tensors."""
    with ExitStack() as stack:

        @cache
        def opened(file: Path) -> Any:
            return stack.enter_context(safe_open(file, "pt"))

        def fetch(x: Stored) -> Weight:
            return x.make(fetch) if x.make else opened(x.file).get_tensor(x.name)

        yield fetch


def join_experts(copies: dict[str, list[Stored]]) -> None:
    """Replace experts that are stored one by one by the stacks that they make.

    A piece that is stored twice stays, and so is reported as unused.
    """
    stacks: dict[str, dict[tuple[int, bool], Stored]] = defaultdict(dict)
    for name in [name for name, found in copies.items() if len(found) == 1]:
        if match := _ONE_EXPERT.fullmatch(name):
            stack = f"{match[1]}.{'down' if match[3] == 'down' else 'gate_up'}_proj"
            stacks[stack][int(match[2]), match[3] == "up"] = copies.pop(name)[0]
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
    return first._replace(name=name, shape=shape, make=partial(_stacked, ordered, count))


def _stacked(pieces: list[Stored], count: int, fetch: Fetch) -> Weight:
    weights = list(map(fetch, pieces))
    if len(set(map(kind_of, weights))) > 1:
        raise SetupError(f"{pieces[0].name} and its layer's other experts are not quantised alike")
    return map_rows(join_rows(weights), lambda x: x.unflatten(0, (count, -1)))
