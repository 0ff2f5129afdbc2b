"""Takes graphs through torch.export and AOTInductor, as a child process of compilers.py."""

import os
import pickle
import sys

import torch
from torch import Tensor

from volery.workers.pipelines.runtime.program import Graph, Size

_INDUCTOR = {
    "cpp.dynamic_threads": True,  # a worker's threads are not known yet
    "compile_threads": 1,  # the children are the pool
}


class _Module(torch.nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return self._graph(*tensors)


def export_graph(graph: Graph, device: torch.device) -> torch.export.ExportedProgram:
    layouts = list(graph.inputs.values())
    sizes = {size for layout in layouts for size in layout.shape if isinstance(size, Size)}
    dims = {size: torch.export.Dim(size.name, min=size.least) for size in sizes}
    shapes = [{i: dims[x] for i, x in enumerate(y.shape) if isinstance(x, Size)} for y in layouts]
    example = [layout.zeros(device) for layout in layouts]
    return torch.export.export(_Module(graph), (example,), dynamic_shapes=(shapes,))


def _serve() -> None:
    """Compile each job on standard input, and answer with a line. A failure ends the process."""
    from torch._inductor import aoti_compile_and_package

    answers = os.dup(1)
    os.dup2(2, 1)  # whatever the compiler prints
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        graph, device, package = pickle.load(sys.stdin.buffer)
        with torch.no_grad():
            exported, settings = export_graph(graph, device), dict(_INDUCTOR)
            aoti_compile_and_package(exported, package_path=str(package), inductor_configs=settings)
        os.write(answers, b"\n")


if __name__ == "__main__":
    _serve()
