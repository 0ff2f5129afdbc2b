"""Builds the streams that carry files. A file is read at once, so an OSError reaches the caller."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from volery.client.requests import invalid
from volery.common.pipelines.files import MAX_PIPELINE_BYTES, pack_files, spec_of
from volery.common.userfiles import decode_text
from volery.protos import volery_pb2 as pb
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.messages import Definition

_PIECE_BYTES = 1 << 20

File = str | PathLike[str]
Items = File | Mapping[str, Any] | Iterable[Mapping[str, Any] | str]  # rows by column, or names
M = TypeVar("M", pb.ReplaceCatalogueRequest, pb.ChangeCatalogueRequest, pb.DeployRequest)


def replacement(
    pipeline: str, file: File, catalogue: str | None
) -> Iterator[pb.ReplaceCatalogueRequest]:
    name, content = Path(file).name, Path(file).read_bytes()
    first = pb.ReplaceCatalogueRequest(pipeline=pipeline, catalogue=catalogue, file_name=name)
    return _pieces(first, content)


def change(
    pipeline: str, kind: str, items: Items, catalogue: str | None
) -> Iterator[pb.ChangeCatalogueRequest]:
    if isinstance(items, str | PathLike):
        name, content = Path(items).name, Path(items).read_bytes()
    else:
        listed = [items] if isinstance(items, Mapping) else items
        try:
            lines = [json.dumps(item, default=_plain) for item in listed]
        except (TypeError, ValueError) as error:
            raise invalid(f"items: {error}") from None
        name, content = "items.jsonl", "\n".join(lines).encode()
    first = pb.ChangeCatalogueRequest(
        pipeline=pipeline, catalogue=catalogue, file_name=name, kind=kind
    )
    return _pieces(first, content)


def deployment(file: File, model: str | None) -> Iterator[pb.DeployRequest]:
    path = Path(file).expanduser().absolute()
    try:
        if len(content := path.read_bytes()) > MAX_PIPELINE_BYTES:
            raise SetupError(f"{path} is over the limit of {MAX_PIPELINE_BYTES:,} bytes")
        text = decode_text(content, path)
        files = pack_files(spec_of(Definition(str(path), text, {})))
    except SetupError as error:
        raise invalid(str(error)) from None
    return _pieces(pb.DeployRequest(file_name=str(path), text=text, model=model), files)


def _pieces(first: M, content: bytes) -> Iterator[M]:
    first.size, starts = len(content), range(0, len(content), _PIECE_BYTES)
    rest = (type(first)(content=content[at : at + _PIECE_BYTES]) for at in starts)
    return itertools.chain([first], rest)


def _plain(value: Any) -> object:
    """Arrays and tensors become lists, and dates and decimals text."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
