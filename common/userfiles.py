"""Reads the files that people write by hand, however their editor saved them."""

import codecs
import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from volery.protos.api.errors import SetupError


def read_bytes(file: Path, limit: int | None = None) -> bytes:
    try:
        with file.open("rb") as stream:
            data = stream.read(limit and limit + 1)
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from error
    if limit and len(data) > limit:
        raise SetupError(f"{file} is over the limit of {limit:,} bytes")
    return data


def read_text(file: Path, limit: int | None = None) -> str:
    return decode_text(read_bytes(file, limit), file)


def decode_text(data: bytes | bytearray, file: Path | str) -> str:
    """UTF-8, or UTF-16 with its byte order mark. Every kind of line ending becomes a newline."""
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{file}, line {line}: not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise SetupError(f"{file} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Starts a SetupError's message with the flag or the key that led to it."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{culprit}{error}") from error


def read_json_value(file: Path, make_object: Callable[[list[Any]], Any] | None = None) -> Any:
    """`make_object` is given each object's pairs of key and value."""
    try:
        return json.loads(read_bytes(file), object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid JSON: {error}") from error


def read_json(file: Path, make_object: Callable[[list[Any]], Any] | None = None) -> dict[str, Any]:
    if not isinstance(content := read_json_value(file, make_object), dict):
        raise SetupError(f"{file} does not hold a JSON object")
    return content
