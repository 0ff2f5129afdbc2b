"""Loads the pipelines of a worker's settings, and those that are deployed to it later."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from volery.common.pipelines.files import spec_of, unpack_files
from volery.common.pipelines.records import Extent, extent_of, is_parquet
from volery.common.userfiles import read_bytes
from volery.protos.api.errors import SetupError
from volery.protos.pipeline import schema
from volery.protos.pipeline.messages import CatalogueFile, Patch
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.host import usable_memory
from volery.workers.models.cache import ModelCache
from volery.workers.options import CompileMode
from volery.workers.pipelines.pipeline import Pipeline

# The memory that reading and indexing a file take at their peak, with some to spare.
_BYTES_PER_BYTE, _BYTES_PER_TEXT_BYTE, _BYTES_PER_LINE = 8, 24, 400


@dataclass(frozen=True)
class PipelineLoader:
    model_cache: ModelCache
    specs: Mapping[str, PipelineSpec]  # of the settings
    compile: CompileMode

    def load(self, patch: Patch, files: bytearray) -> Pipeline | None:
        """None if it is neither deployed nor in the settings. Raises SetupError."""
        if not patch.definition:
            spec = self.specs.get(patch.pipeline)
            return Pipeline(spec, self.model_cache) if spec else None
        folder = tempfile.mkdtemp(prefix="volery-pipeline-")
        try:
            spec = unpack_files(spec_of(patch.definition), files, Path(folder))
            for catalogue in spec.catalogues.values():
                check_room(CatalogueFile(catalogue.file, read_bytes(spec.beside(catalogue.file))))
            pipeline = Pipeline(self._pinned(spec, patch.definition.pins), self.model_cache)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(pipeline, shutil.rmtree, folder, ignore_errors=True)
        pipeline.stamp = patch.stamp
        return pipeline

    def start_build(self, pipeline: Pipeline) -> None:
        if self.compile != "off":
            pipeline.forms.start_build(background=self.compile == "background")

    def _pinned(self, spec: PipelineSpec, pins: Mapping[str, str]) -> PipelineSpec:
        """A name that the settings have too keeps their commit, and so shares their weights."""

        def pin(name: str | None) -> str | None:
            return name if name in self.model_cache.pins else pins.get(name or "", name)

        pinned = {
            name: replace(node, model=pin(node.model), adapter=pin(node.adapter))
            for name, node in spec.nodes.items()
            if isinstance(node, schema.ModelNode)
        }
        return replace(spec, nodes=spec.nodes | pinned)


def check_room(file: CatalogueFile | int) -> None:
    """Given only its size, this is the least that a file can need."""
    lines, size = Extent(0, file) if isinstance(file, int) else extent_of(file)
    is_text = not isinstance(file, int) and not is_parquet(file.name)
    needed = size * (_BYTES_PER_TEXT_BYTE if is_text else _BYTES_PER_BYTE) + lines * _BYTES_PER_LINE
    if needed > (free := usable_memory().free_bytes):
        sizes = f"{needed >> 20:,} MiB to index, and a worker has {free >> 20:,} MiB"
        raise SetupError(f"needs at least {sizes} of free memory")
