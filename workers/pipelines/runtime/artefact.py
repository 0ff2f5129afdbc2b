"""A pipeline's compiled graphs on disk: a folder of AOTInductor packages, and their manifest.

The manifest is written last, once the graphs have passed their check. A package is loaded only if
the manifest is the one that this process would write, checksums included; anything else is rebuilt.
"""

import hashlib
import itertools
import json
import logging
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from volery.kernels.build import BuildError, cache_folder, cpu_features
from volery.workers.pipelines.runtime.compilers import compile_graphs
from volery.workers.pipelines.runtime.native import CompiledGraph, native_classes
from volery.workers.pipelines.runtime.program import Graph

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"

# The code that a graph is traced from, or calls, relative to the `volery` package.
_SOURCES = (
    "kernels/*.py",
    "kernels/csrc/ops.cpp",
    "workers/models/decoder.py",
    "workers/pipelines/graphs/*.py",
    "workers/pipelines/runtime/export.py",
)

Compiled = dict[str, CompiledGraph]


class Artefact:
    """Weights are inputs of the graphs, so `fingerprint` need cover only the models' shapes."""

    def __init__(
        self, pipeline: str, graphs: Mapping[str, Graph], device: torch.device, fingerprint: str
    ) -> None:
        self._graphs = dict(graphs)
        self._device = device
        self._toolchain = {
            "format": FORMAT,
            "torch": torch.__version__,
            "device": _describe(device),
            "code": _code_digest(),
        }
        self._identity = self._toolchain | {"pipeline": pipeline, "model_fingerprint": fingerprint}
        digest = _digest(repr((self._identity, sorted(graphs))).encode())
        self.folder = cache_folder() / "pipelines" / f"{pipeline}-{digest[:12]}"
        self.rebuilt = False

    def load(self, check: Callable[[Compiled], None]) -> Compiled:
        """Build first if need be; `check` then vets the new graphs. Raises BuildError."""
        native_classes()
        try:
            if not self._problem():  # with no lock, a cache that is read-only will do
                return self._open()
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                if problem := self._problem():  # another worker may have built it meanwhile
                    logger.info("compiling pipeline %s: %s", self._identity["pipeline"], problem)
                    return self._build(check)
                return self._open()
        except OSError as error:
            raise BuildError(f"cannot write {self.folder}: {error}") from error

    def _problem(self) -> str | None:
        if not (self.folder / MANIFEST).exists():
            return "the cache has no match"
        if not (manifest := _read_manifest(self.folder)):
            return f"{self.folder / MANIFEST} is damaged"
        for key, value in self._identity.items():
            if manifest.get(key) != value:
                return f"{self.folder} is stale: its {key} is {manifest.get(key)}, not {value}"
        for name in self._graphs:
            if not _is_intact(self.folder, manifest, name):
                return f"{self.folder / _file(name)} is damaged or missing"
        return None

    def _build(self, check: Callable[[Compiled], None]) -> Compiled:
        donors = self._donors()
        (self.folder / MANIFEST).unlink(missing_ok=True)
        for name, donor in donors.items():
            if donor != self.folder:
                shutil.copyfile(donor / _file(name), self.folder / _file(name))
        missing = {self.folder / _file(n): x for n, x in self._graphs.items() if n not in donors}
        logger.info("  %d graph(s) to build, %d reused", len(missing), len(donors))
        numbers, start = itertools.count(1), time.monotonic()

        def report(graph: Graph) -> None:
            seconds = time.monotonic() - start
            logger.info(
                "  %d of %d after %.0f s: %s", next(numbers), len(missing), seconds, graph.name
            )

        compile_graphs(missing, self._device, report)
        check(compiled := self._open())
        checksums = {_file(x): _digest((self.folder / _file(x)).read_bytes()) for x in self._graphs}
        manifest = self._identity | {"checksums": checksums}
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        self.rebuilt = True
        return compiled

    def _donors(self) -> dict[str, Path]:
        """For each graph, an artefact with a sound build of it. Pipelines share most graphs."""
        donors: dict[str, Path] = {}
        for folder in [self.folder, *sorted(self.folder.parent.iterdir())]:
            manifest = _read_manifest(folder)
            if all(manifest.get(key) == value for key, value in self._toolchain.items()):
                wanted = self._graphs.keys() - donors.keys()
                donors |= {name: folder for name in wanted if _is_intact(folder, manifest, name)}
        return donors

    def _open(self) -> Compiled:
        try:
            return {x: native_classes().Graph(str(self.folder / _file(x))) for x in self._graphs}
        except RuntimeError as error:
            raise BuildError(f"{self.folder} does not load: {error}") from error


def _file(graph_name: str) -> str:
    return f"{graph_name}.pt2"


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest if isinstance(manifest["checksums"], dict) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _is_intact(folder: Path, manifest: dict[str, Any], graph_name: str) -> bool:
    try:
        expected = manifest["checksums"][_file(graph_name)]
        return _digest((folder / _file(graph_name)).read_bytes()) == expected
    except (OSError, KeyError):
        return False


def _describe(device: torch.device) -> str:
    """A package holds native code for the host too, so the CPU always counts."""
    cpu = f"cpu {_digest(cpu_features().encode())[:12]}"
    return f"{torch.cuda.get_device_name(device)}, {cpu}" if device.type == "cuda" else cpu


def _code_digest() -> str:
    root = Path(__file__).parents[3]
    files = sorted(file for pattern in _SOURCES for file in root.glob(pattern))
    return _digest(b"".join(file.read_bytes() for file in files))[:12]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
