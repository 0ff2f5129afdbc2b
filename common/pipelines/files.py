"""Reads users' pipeline files."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from volery.common.userfiles import read_yaml
from volery.protos.pipeline.spec import PipelineSpec, parse_pipeline


def read_pipelines(files: Iterable[str | PathLike[str]]) -> list[PipelineSpec]:
    specs: dict[str, PipelineSpec] = {}
    for file in files:
        path = Path(file).expanduser().absolute()
        spec = parse_pipeline(read_yaml(path), path)
        if (other := specs.setdefault(spec.name, spec)).file != path:
            raise spec.fault("name", f"{spec.name} is also the name in {other.file}")
    return list(specs.values())
