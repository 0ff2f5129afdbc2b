"""Counts the nodes of a request before it is parsed.

A parser is one call of C, during which no stream moves. Its time and memory follow the number of
nodes, and 32 MiB can hold 16 million. Counting is done in short calls.
"""

import json
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from volery.protos.api.errors import InvalidRequest, first_line

MAX_REQUEST_BYTES = 32 << 20
MAX_VALUES = 4 << 20  # of any kind, such as token ids
MAX_OBJECTS = 256 << 10  # strings, lists, objects and messages, which cost far more than numbers

_MOST_VALUES_IN_ONE_CALL = 512 << 10
_SLICE_BYTES = 64 << 10
_CONTINUING_BYTES = bytes(range(0x80, 0x100))  # of a varint
_VARINT, _LENGTH_FIRST = 0, 2  # protobuf's wire types
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class NodeCount:
    """Of one request. Each method raises InvalidRequest once the count is past a limit."""

    def __init__(self) -> None:
        self.values = self.objects = 0

    @property
    def parsed_bytes(self) -> int:
        """About what the nodes take as Python objects."""
        return 48 * self.values + 128 * self.objects

    def loads(self, text: bytes) -> Any:
        """Raises orjson.JSONDecodeError too."""
        self.add_json(text)
        return self.parse_json(text)

    def parse_json(self, text: bytes) -> Any:
        """Once it is counted. Raises orjson.JSONDecodeError, also for what no tokenizer takes: NaN,
        and half of a surrogate pair."""
        if self.values <= _MOST_VALUES_IN_ONE_CALL:
            return orjson.loads(text)
        try:  # other threads get the GIL each time that this calls back, and never within orjson
            value = json.loads(
                text.decode(), parse_int=_number, parse_float=_number, parse_constant=_number
            )
            _check_strings(value)
        except (ValueError, RecursionError) as error:
            raise orjson.JSONDecodeError(first_line(error), "", 0) from None
        return value

    def add_json(self, text: bytes) -> None:
        in_string, backslash = False, b""
        for part in _slices(text, 0, len(text)):
            part = (backslash + part).replace(b"\\\\", b"")
            backslash = b"\\" if part.endswith(b"\\") else b""
            pieces = part.replace(b'\\"', b"").split(b'"')
            outside = b"".join(pieces[in_string::2])
            num_quotes = len(pieces) - 1
            num_strings = (num_quotes + (not in_string)) // 2  # that begin here
            in_string ^= bool(num_quotes % 2)
            containers = outside.count(b"[") + outside.count(b"{")
            self._add(outside.count(b",") + containers, num_strings + containers)

    def add_message(self, wire: bytes, kind: Descriptor) -> None:
        """What is malformed is left for the parser to refuse."""
        unread = [(kind, 0, len(wire))]
        while unread:
            kind, at, end = unread.pop()
            while at < end:
                tag, at = _varint(wire, at)
                self._add(1, 1)
                if tag & 7 == _VARINT:
                    _, at = _varint(wire, at)
                elif tag & 7 == _LENGTH_FIRST:
                    length, start = _varint(wire, at)
                    at = min(start + length, end)
                    field = kind.fields_by_number.get(tag >> 3)
                    if field and field.message_type:
                        unread.append((field.message_type, start, at))
                    elif field:
                        self._add_packed(field, wire, start, at)
                else:
                    at += _FIXED_BYTES.get(tag & 7, 0)

    def _add_packed(self, field: FieldDescriptor, wire: bytes, start: int, end: int) -> None:
        if field.type == FieldDescriptor.TYPE_DOUBLE:
            self._add((end - start) // 8, 0)
        elif field.type not in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            for part in _slices(wire, start, end):
                self._add(len(part.translate(None, _CONTINUING_BYTES)), 0)

    def _add(self, values: int, objects: int) -> None:
        self.values += values
        self.objects += objects
        if self.objects > MAX_OBJECTS:
            raise InvalidRequest("request", f"has over {MAX_OBJECTS:,} strings, lists and objects")
        if self.values > MAX_VALUES:
            raise InvalidRequest("request", f"has over {MAX_VALUES:,} values")


def _slices(data: bytes, start: int, end: int) -> Iterator[bytes]:
    """Between two of them it offers the GIL, which the event loop needs again after each of its
    many system calls."""
    for at in range(start, end, _SLICE_BYTES):
        if at > start:
            time.sleep(0)
        yield data[at : min(at + _SLICE_BYTES, end)]


def _number(text: str) -> float:
    return orjson.loads(text)


def _check_strings(value: object) -> None:
    """Raises UnicodeEncodeError."""
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, list | dict):
        for part in chain(value, value.values()) if isinstance(value, dict) else value:
            _check_strings(part)


def _varint(wire: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(wire[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return 0, len(wire)
