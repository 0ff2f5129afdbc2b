"""The input file. One pass notes where each row is, and a body is read again when it is sent."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson
from xxhash import xxh3_128_hexdigest

from volery.cluster.batch.order import prefix_key
from volery.protos.api.errors import SetupError
from volery.router.limits.sizes import MAX_REQUEST_BYTES

ID_PREFIX = "batch_req_v1_"  # the version is that of the digest which follows, as a resume reads it
MAX_ROWS = 10_000_000
MAX_LINE_BYTES = 2 * MAX_REQUEST_BYTES
MAX_CUSTOM_ID_CHARACTERS = 1024

_URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/embed", "/classify"),
    *("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"),
)
_PIPELINE_URL = re.compile(r"/v1/pipelines/\w[\w.-]{0,254}")


class Fault(NamedTuple):
    code: str
    message: str


class Row(NamedTuple):
    id: str  # of its result. It is a digest of the line, so it stays when other lines move
    custom_id: str | None
    line: int
    offset: int
    prefix_key: bytes
    fault: Fault | None  # why it cannot be sent


class _BadRow(Exception):
    """Its arguments are a Fault's."""


class Rows:
    def __init__(self, path: Path, file: BinaryIO, background: bool) -> None:
        """`background` gives a priority of 1 to the rows that have no priority, bid or value."""
        self._path, self._file, self._background = path, file, background

    def scan(self) -> list[Row]:
        """Raises SetupError for a file with no sound row, which is likely the wrong file."""
        rows: list[Row] = []
        first_lines: dict[str, int] = {}
        repeats: Counter[str] = Counter()
        for number, offset, text in self._lines():
            if len(rows) == MAX_ROWS:
                raise SetupError(f"{self._path} has over {MAX_ROWS:,} rows; split it")
            digest, custom_id, key, fault = xxh3_128_hexdigest(text), None, b"", None
            try:
                custom_id = _custom_id(fields := _parse(text))
                if (first := first_lines.setdefault(custom_id, number)) != number:
                    raise _BadRow("duplicate_custom_id", f"line {first} has the same custom_id")
                url, _ = self._request(fields)
                key = prefix_key(url, fields["body"])
            except _BadRow as bad:
                fault = Fault(*bad.args)
                repeats[digest] += 1  # equal lines need a result each
                digest += f"_{repeats[digest]}"
            rows.append(Row(ID_PREFIX + digest, custom_id, number, offset, key, fault))
        if not rows:
            raise SetupError(f"{self._path} has no rows")
        if (fault := rows[0].fault) and all(row.fault for row in rows):
            first_fault = f"line {rows[0].line}: {fault.message}"
            raise SetupError(f"{self._path} has no row that can be sent; {first_fault}")
        return rows

    def request(self, row: Row) -> tuple[str, bytes]:
        """The URL and the body of a row that has no fault."""
        self._file.seek(row.offset)
        text = _trimmed(self._file.readline(MAX_LINE_BYTES))
        if ID_PREFIX + xxh3_128_hexdigest(text) != row.id:
            raise SetupError(f"{self._path} changed during the run, at or before line {row.line}")
        return self._request(_parse(text))

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Those that are not blank, with their numbers and offsets. One too long is cut short."""
        number = offset = 0
        while line := self._file.readline(MAX_LINE_BYTES):
            if not number and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise SetupError(f"{self._path} is UTF-16; save the file as UTF-8")
            number, size, rest = number + 1, len(line), line
            while len(rest) == MAX_LINE_BYTES and not rest.endswith(b"\n"):
                size += len(rest := self._file.readline(MAX_LINE_BYTES))
            if text := _trimmed(line) if size == len(line) else line:
                yield number, offset, text
            offset += size

    def _request(self, fields: dict[str, Any]) -> tuple[str, bytes]:
        url, body = fields.get("url"), fields.get("body")
        if str(fields.get("method", "POST")).upper() != "POST":
            raise _BadRow("invalid_method", "method must be POST")
        if not (url in _URLS or (isinstance(url, str) and _PIPELINE_URL.fullmatch(url))):
            raise _BadRow("invalid_url", f"url must be {', '.join(_URLS)} or /v1/pipelines/NAME")
        if not isinstance(body, dict):
            raise _BadRow("invalid_body", "body must be an object")
        body = {k: x for k, x in body.items() if k not in ("stream", "stream_options")}
        if self._background and all(body.get(x) is None for x in ("priority", "bid", "value")):
            body["priority"] = 1
        if url == "/v1/responses":  # or they would push live conversations out of the store
            body.setdefault("store", False)
        try:
            data = orjson.dumps(body)
        except orjson.JSONEncodeError:
            raise _BadRow("invalid_body", "body is nested too deeply") from None
        if len(data) > MAX_REQUEST_BYTES:
            raise _BadRow("too_large", f"body is over {MAX_REQUEST_BYTES >> 20} MiB")
        return str(url), data


def _trimmed(line: bytes) -> bytes:
    """Any line may have a byte order mark, where files were joined."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _parse(text: bytes) -> dict[str, Any]:
    if len(text) >= MAX_LINE_BYTES:
        raise _BadRow("too_large", f"the line is over {MAX_LINE_BYTES >> 20} MiB")
    try:
        if isinstance(fields := orjson.loads(text), dict):
            return fields
    except orjson.JSONDecodeError as error:
        problem = f"not a JSON object on one line, in UTF-8: {error.msg}, at column {error.colno}"
        raise _BadRow("invalid_json_line", problem) from None
    raise _BadRow("invalid_json_line", "not a JSON object; each line holds one row")


def _custom_id(fields: dict[str, Any]) -> str:
    name = fields.get("custom_id")
    if not (isinstance(name, str) and 0 < len(name) <= MAX_CUSTOM_ID_CHARACTERS):
        rule = f"a string of 1 to {MAX_CUSTOM_ID_CHARACTERS:,} characters"
        raise _BadRow("invalid_custom_id", f"custom_id must be {rule}")
    return name
