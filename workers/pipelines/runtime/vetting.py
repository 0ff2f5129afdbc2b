"""Holds newly compiled graphs to their eager form before they are trusted."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from volery.kernels.build import BuildError
from volery.protos.errors import first_line
from volery.workers.pipelines.runtime.native import CompiledGraph
from volery.workers.pipelines.runtime.program import Graph

_CALLS_CHECKED = 2  # a beam search's second step has other shapes than its first


class Comparison:
    """An eager runtime's `invoke`. A graph may run twice, as it writes the same KV both times."""

    def __init__(self, compiled: Mapping[str, CompiledGraph]) -> None:
        self._compiled = compiled
        self._calls: Counter[str] = Counter()

    def __call__(self, graph: Graph, inputs: list[Tensor]) -> Sequence[Tensor]:
        name = graph.name
        self._calls[name] += 1
        if self._calls[name] > _CALLS_CHECKED:
            return graph(*inputs)
        try:
            actual = self._compiled[name].run(inputs)  # first, so that it must write its own KV
        except RuntimeError as error:
            raise BuildError(f"compiled, {name} fails: {first_line(error)}") from error
        expected = graph(*inputs)
        rough = any(x.is_cuda or x.dtype == torch.float8_e4m3fn for x in inputs)
        for ours, theirs in zip(actual, expected, strict=True):
            if not _agree(ours, theirs, 5e-2 if rough else 1e-4):
                raise BuildError(f"compiled, {name} disagrees with its eager form")
        return expected


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Ids and places are left out, as a tie may fall either way. Their scores are compared."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return True
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * max(scale, 1), equal_nan=True)
