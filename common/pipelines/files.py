"""Reads users' pipeline files, and unpacks the files that a deployed one names."""

import hashlib
import io
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from volery.common.yamlfiles import parse_yaml, read_yaml
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.messages import Definition
from volery.protos.pipeline.spec import PipelineSpec, parse_pipeline


def read_pipelines(files: Iterable[str | PathLike[str]]) -> list[PipelineSpec]:
    specs: dict[str, PipelineSpec] = {}
    for file in files:
        path = Path(file).expanduser().absolute()
        spec = parse_pipeline(read_yaml(path), path)
        if (other := specs.setdefault(spec.name, spec)).file != path:
            raise spec.fault("name", f"{spec.name} is also the name in {other.file}")
    return list(specs.values())


def spec_of(definition: Definition) -> PipelineSpec:
    file = Path(definition.file)
    return parse_pipeline(parse_yaml(definition.text, file), file)


def unpack_files(spec: PipelineSpec, packed: bytes | bytearray, folder: Path) -> PipelineSpec:
    """The same pipeline, reading copies of its files. A member's name is never used as a path."""
    copies = {}
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            for name in spec.files():
                if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                    raise zipfile.BadZipFile(f"{name} is compressed")
                place = folder / hashlib.sha256(name.encode()).hexdigest()[:8]
                place.mkdir()
                copies[name] = place / Path(name).name
                copies[name].write_bytes(archive.read(name))
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise SetupError(f"{spec.file}: its files cannot be unpacked: {error}") from error
    return replace(spec, copies=copies)
