"""Takes a graph through torch.export and AOTInductor."""

import secrets
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from volery.workers.pipelines.runtime.cache import publish
from volery.workers.pipelines.runtime.program import Graph, Size

_INDUCTOR = {
    "cpp.dynamic_threads": True,  # a worker's threads are not known yet
    "compile_threads": 1,  # the children are the pool
}
_INDUCTOR_FOR_CUDA = {
    "cpp.vec_isa_ok": False,  # no kernel runs on the host, and each probe of it takes seconds
    # Nothing runs at the graph's own sizes, as the GPU is full: Triton's kernels are tuned alone,
    # products are not timed with padding, and constants are not folded on the device.
    "triton.autotune_at_compile_time": True,
    "shape_padding": False,
    "joint_graph_constant_folding": False,
}


class _Module(torch.nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return self._graph(*tensors)


def export_graph(graph: Graph, device: torch.device) -> torch.export.ExportedProgram:
    """Its example inputs take no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    layouts = list(graph.inputs.values())
    sizes = {size for layout in layouts for size in layout.shape if isinstance(size, Size)}
    dims = {size: torch.export.Dim(size.name, min=size.least, max=size.most) for size in sizes}
    shapes = [{i: dims[x] for i, x in enumerate(y.shape) if isinstance(x, Size)} for y in layouts]
    typical = {size: size.typical for size in sizes}
    with FakeTensorMode(allow_non_fake_inputs=True):
        example = [torch.empty(x.sized(typical), dtype=x.dtype, device=device) for x in layouts]
    return torch.export.export(_Module(graph), (example,), dynamic_shapes=(shapes,))


def compile_graph(graph: Graph, device: torch.device, folder: Path) -> None:
    """Into a GraphCache's folder."""
    from torch._inductor import aoti_compile_and_package

    settings: dict[str, Any] = _INDUCTOR | (_INDUCTOR_FOR_CUDA if device.type == "cuda" else {})
    package = folder / f"unfinished-{graph.name}-{secrets.token_hex(4)}.pt2"
    with torch.no_grad():
        exported = export_graph(graph, device)
        aoti_compile_and_package(exported, package_path=str(package), inductor_configs=settings)
    publish(package, graph.name)
