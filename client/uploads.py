"""Builds the streams that carry files. A file is read at once, so an OSError reaches the caller."""

import io
import itertools
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from volery.client.requests import invalid
from volery.common.userfiles import decode_text, read_bytes
from volery.protos import volery_pb2 as pb
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.messages import MAX_PIPELINE_BYTES, MAX_UPLOAD_BYTES

_PIECE_BYTES = 1 << 20
_YAML_SPELLINGS = {" ": r"(?:\\?\s)+", "'": "''?", "\t": r"(?:\t|\\t)", "\xa0": r"(?:\xa0|\\_)"}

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


def pipeline_file(file: File) -> pb.ListPipelineFilesRequest:
    path = Path(file).expanduser().absolute()
    if len(content := path.read_bytes()) > MAX_PIPELINE_BYTES:
        raise invalid(f"{path} is over the limit of {MAX_PIPELINE_BYTES:,} bytes")
    try:
        return pb.ListPipelineFilesRequest(file_name=str(path), text=decode_text(content, path))
    except SetupError as error:
        raise invalid(str(error)) from None


def deployment(
    pipeline: pb.ListPipelineFilesRequest, names: Sequence[str], model: str | None
) -> Iterator[pb.DeployRequest]:
    """The router gives the `names`, but must not get to choose among this machine's files."""
    path, text = pipeline.file_name, pipeline.text
    for name in names:
        if not _is_written_in(text, name):
            raise invalid(f"the router asks for {name!r:.200}, which {path} does not name")
    try:
        files = pack_files(Path(path).parent, names)
    except SetupError as error:
        raise invalid(str(error)) from None
    return _pieces(pb.DeployRequest(file_name=path, text=text, model=model), files)


def pack_files(folder: Path, names: Iterable[str]) -> bytes:
    """A zip archive, not compressed, whose members have the names that the pipeline gives them."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in names:
            content = read_bytes(folder / Path(name).expanduser(), MAX_UPLOAD_BYTES)
            archive.writestr(zipfile.ZipInfo(name), content)
    return packed.getvalue()


def _is_written_in(text: str, name: str) -> bool:
    """Whether YAML text has it, plain, quoted or escaped: whole, or as in `NAME:function`."""

    def spellings(character: str) -> str:
        plain = _YAML_SPELLINGS.get(character, re.escape(character))
        return rf"(?:\\\n\s*)?(?:\\?{plain}|\\[xuU]0*(?i:{ord(character):x}))"

    pattern = "".join(map(spellings, re.sub(" +", " ", name)))
    return bool(re.search(rf"""(?<![^\s"'{{,:]){pattern}(?![^\s"'}},:])""", text))


def _pieces(first: M, content: bytes) -> Iterator[M]:
    first.size, starts = len(content), range(0, len(content), _PIECE_BYTES)
    rest = (type(first)(content=content[at : at + _PIECE_BYTES]) for at in starts)
    return itertools.chain([first], rest)


def _plain(value: Any) -> object:
    """Arrays and tensors become lists, and dates and decimals text."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
