"""Holds compiled graphs to their eager form before they are trusted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from volery.kernels.cpu.build import BuildError
from volery.protos.api.errors import first_line
from volery.workers.pipelines.runtime.eager import EagerRuntime
from volery.workers.pipelines.runtime.native import CompiledGraph
from volery.workers.pipelines.runtime.program import Graph, LoopTest, Program, Register

_CALLS_CHECKED = 2  # a beam search's second step has other shapes than its first
_TURN_S = 0.05


def verify(
    program: Program, inputs: Mapping[Register, Tensor], compiled: Mapping[str, CompiledGraph]
) -> Iterator[None]:
    """Run the program eagerly, and each graph beside its first calls. Raises BuildError.

    Every loop takes one turn, so every graph is reached. It yields often. A batch may run
    meanwhile and overwrite its KV, since both forms of a call still read the same.
    """
    calls: Counter[str] = Counter()
    constants = set(map(id, program.constants.values()))

    def compare(graph: Graph, tensors: list[Tensor]) -> Sequence[Tensor]:
        calls[graph.name] += 1
        if calls[graph.name] > _CALLS_CHECKED:
            return graph(*tensors)
        own = [
            x.clone() if x.is_floating_point() and id(x) not in constants else x for x in tensors
        ]
        try:
            actual = compiled[graph.name].run(own)  # first, so that it must write its own KV
        except RuntimeError as error:
            raise BuildError(f"compiled, {graph.name} fails: {first_line(error)}") from error
        expected = graph(*tensors)
        rough = any(x.is_cuda or x.dtype == torch.float8_e4m3fn for x in tensors)
        for ours, theirs in zip(actual, expected, strict=True):
            if not _agree(ours, theirs, 5e-2 if rough else 1e-4):
                raise BuildError(f"compiled, {graph.name} disagrees with its eager form")
        return expected

    loops = (step for step in program.instructions if isinstance(step, LoopTest))
    runtime = EagerRuntime(program, compare)
    runtime.start({**inputs, **{loop.turns: torch.tensor([1, 1]) for loop in loops}})
    while not runtime.advance(_TURN_S):
        yield


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Ids and places are left out, as a tie may fall either way. Their scores are compared."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return True
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * max(scale, 1), equal_nan=True)
