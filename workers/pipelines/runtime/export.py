"""Takes one graph through torch.export and AOTInductor."""

import traceback
import warnings
from pathlib import Path

import torch
from torch import Tensor

from volery.kernels.build import BuildError
from volery.protos.errors import first_line
from volery.workers.pipelines.runtime.program import Graph, Size

_INDUCTOR = {
    "cpp.dynamic_threads": True,  # a worker's threads are not known yet
    "compile_threads": 1,  # a pool of processes would outlive the build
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


def compile_graph(graph: Graph, device: torch.device, package: Path) -> None:
    """Raises BuildError, and leaves the whole story in a log beside `package`."""
    from torch._inductor import aoti_compile_and_package

    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            exported = export_graph(graph, device)
            settings = dict(_INDUCTOR)
            aoti_compile_and_package(exported, package_path=str(package), inductor_configs=settings)
    except Exception as error:  # the compiler's layers each have their own types
        log = package.with_suffix(".log")
        log.write_text(traceback.format_exc())
        raise BuildError(
            f"{graph.name} did not compile ({first_line(error)}); see {log}"
        ) from error
