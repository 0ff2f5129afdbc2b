"""Compiled graphs on disk: one AOTInductor package each, shared by every pipeline that has it.

A folder holds the packages of one toolchain. A package's name has its graph's name and its own
checksum, so one rename publishes it, and a damaged one is not found.
"""

import ast
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch

from volery.kernels.cpu.build import cache_folder
from volery.kernels.cpu.tuning import this_cpu
from volery.workers.pipelines.runtime.program import Graph

FORMAT = 2

_PACKAGE_ROOT = Path(__file__).parents[3]
_GRAPHS = _PACKAGE_ROOT / "workers" / "pipelines" / "graphs"
# What a graph depends on besides its own module's imports. One that has moved is an error.
_ALSO_TRACED = (
    "kernels/cpu/kernels.py",
    "kernels/gpu/kernels.py",
    "workers/pipelines/runtime/export.py",
)
_OPERATORS = "kernels/cpu/csrc/ops.cpp"


class GraphCache:
    def __init__(self, device: torch.device) -> None:
        toolchain = torch.__version__, _describe(device), _code_digest()
        name = f"format{FORMAT}-{_digest(repr(toolchain).encode())}"
        self.folder = cache_folder() / "graphs" / name

    def find(self, graph: Graph) -> Path | None:
        for package in self.folder.glob(f"{graph.name}.*.pt2"):
            try:
                if package.name == _file_name(graph.name, package.read_bytes()):
                    return package
            except OSError:
                continue
        return None


def publish(package: Path, graph_name: str) -> None:
    """Give a finished package, which is in the cache's folder, its lasting name."""
    package.replace(package.with_name(_file_name(graph_name, package.read_bytes())))


def traced_sources() -> list[Path]:
    """The code that graphs are traced from, or call."""
    roots = [*_GRAPHS.iterdir(), *(_PACKAGE_ROOT / name for name in _ALSO_TRACED)]
    found, waiting = set(), [file for file in roots if file.suffix == ".py"]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _imported_by(file)
    return [*sorted(found), _PACKAGE_ROOT / _OPERATORS]


def _imported_by(file: Path) -> Iterable[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("volery."):
            module = _PACKAGE_ROOT.joinpath(*str(node.module).split(".")[1:])
            candidates = module, *(module / alias.name for alias in node.names)
            files = (file for x in candidates for file in (x.with_suffix(".py"), x / "__init__.py"))
            yield from filter(Path.exists, files)


@functools.cache
def _code_digest() -> str:
    return _digest(b"".join(file.read_bytes() for file in traced_sources()))


def _describe(device: torch.device) -> tuple[str, ...]:
    """A package holds native code for the host too, so the CPU always counts."""
    gpu = [torch.cuda.get_device_name(device)] if device.type == "cuda" else []
    return this_cpu().features, *gpu


def _file_name(graph_name: str, content: bytes) -> str:
    return f"{graph_name}.{_digest(content)}.pt2"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
