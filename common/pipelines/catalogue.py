"""Reads a catalogue from text, CSV or JSON Lines, however it was saved."""

import csv
import hashlib
import io
import json
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import msgpack

from volery.common.userfiles import decode_text
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.schema import Catalogue

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines: a spreadsheet may have a title above its header
_ID = r"-?\d+(?:\.0)?"  # pandas writes 7.0
_IDS = re.compile(rf"[\[(]?\s*{_ID}(?:[\s,;]+{_ID})*\s*[\])]?")
# How spreadsheets, R, pandas and databases write that a number is missing.
_NO_NUMBER = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"}
TOKEN_NAME = re.compile(r"<[^<>]+>")

Records = Iterator[tuple[int, list[Any]]]  # a line's number, and its cells in the wanted columns


@dataclass
class Rows:
    """A catalogue by columns. An item has one row for each of its semantic ids."""

    source: str  # the file's name, for messages
    lines: list[int] = field(default_factory=list)
    items: list[str] = field(default_factory=list)
    semantic_ids: list[Text] = field(default_factory=list)  # empty if the items are text
    fields: dict[str, list[Any]] = field(default_factory=dict)

    def version(self) -> str:
        """A digest of the contents, which does not depend on how the file was saved."""
        contents = msgpack.packb([self.items, self.semantic_ids, self.fields])
        return hashlib.sha256(contents).hexdigest()[:12]

    def fault(self, row: int, problem: str) -> SetupError:
        return SetupError(f"{self.source}, line {self.lines[row]}: {problem}")


def parse_catalogue(spec: Catalogue, name: str, content: bytes | bytearray) -> Rows:
    """`name`'s ending gives the format. Of rows that repeat an item and its id, the first stays."""
    text, ending = decode_text(content, name), PurePath(name).suffix.lower()
    columns = [spec.item, *([spec.semantic_id] if spec.semantic_id else []), *spec.fields]
    if not text.strip():
        raise SetupError(f"{name} has no items")
    if ending in (".csv", ".tsv"):
        records = _csv_records(text, columns, name)
    elif ending in (".jsonl", ".ndjson"):
        records = _json_records(text, columns, name, spec)
    elif ending not in (".txt", ""):
        raise SetupError(f"{name}: a catalogue is a .txt, .csv, .tsv or .jsonl file")
    elif len(columns) > 1:
        raise SetupError(f"{name}: text has no column {columns[1]}; use CSV or JSON Lines")
    else:
        lines = enumerate(text.split("\n"), 1)
        records = ((number, [item]) for number, line in lines if (item := _trim(line)))

    rows = Rows(name, fields={column: [] for column in spec.fields})
    seen: set[object] = set()
    for line, cells in records:
        try:
            _add_row(rows, seen, spec, line, cells)
        except ValueError as error:
            raise SetupError(f"{name}, line {line}: {error}") from None
    if not rows.items:
        raise SetupError(f"{name} has no items")
    return rows


def _add_row(rows: Rows, seen: set[object], spec: Catalogue, line: int, cells: list[Any]) -> None:
    if not (item := _text(spec.item, cells[0])):
        raise ValueError(f"{spec.item} is empty")
    semantic_id = _semantic_id(spec.semantic_id, cells[1]) if spec.semantic_id else None
    if (key := (item, str(semantic_id)) if semantic_id else item) in seen:
        return
    seen.add(key)
    rows.lines.append(line)
    rows.items.append(item)
    if semantic_id:
        rows.semantic_ids.append(semantic_id)
    for column, cell in zip(spec.fields, cells[-len(spec.fields) :], strict=False):
        rows.fields[column].append(_field(spec, column, cell))


def _field(spec: Catalogue, column: str, cell: Any) -> str | float:
    text = _text(column, cell)
    if spec.fields[column] == "text":
        return text or spec.defaults.get(column, "")
    if text.lower() not in _NO_NUMBER:
        return _number(column, text)
    if column not in spec.defaults:
        raise ValueError(
            f"{column} must be a number, not {repr(text) if text else 'blank'}; "
            f"{_how_to_default(spec, column)}"
        )
    return spec.defaults[column]


def _how_to_default(spec: Catalogue, column: str) -> str:
    kind = spec.fields[column]
    example = f"{column}: {{type: {kind}, default: {0 if kind == 'number' else repr('')}}}"
    return f"the pipeline file may give the field a default, as in `{example}`"


def _trim(text: str) -> str:
    """Files that were joined end to end have byte order marks inside."""
    return text.strip().strip("\ufeff").strip()


def _text(column: str, cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise ValueError(f"{column} must be text, not {reprlib.repr(cell)}")
    text = "" if cell is None else _trim(str(cell))
    text.encode()  # JSON can spell half of a surrogate pair
    return text


def _number(column: str, cell: str) -> float:
    text = cell
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{column} is {text}, which may be thousands or a fraction; use no comma")
    if grouped := re.fullmatch(r"([-+]?\d{1,3}([,.'\s])\d{3}(?:\2\d{3})*)(?!\2)([,.]\d+)", text):
        text = grouped[1].replace(grouped[2], "") + grouped[3]  # 1,200.5 or 1.200,5
    try:
        if abs(number := float(text.replace(",", "."))) <= 1e30:
            return number
    except ValueError:
        pass
    raise ValueError(f"{column} must be a number, not {reprlib.repr(cell)}")


def _semantic_id(column: str, cell: Any) -> Text:
    """Token ids, as a list or written out; or else the names of tokens, as in <a_1><b_7>."""
    if isinstance(cell, list) and cell:
        if not all(re.fullmatch(r"-?\d{1,9}(\.0)?", str(x)) for x in cell):
            raise ValueError(f"{column} must hold token ids, not {reprlib.repr(cell)}")
        return [int(float(x)) for x in cell]
    if not (text := _text(column, cell)):
        raise ValueError(f"{column} is empty")
    if _IDS.fullmatch(text):
        return _semantic_id(column, re.findall(_ID, text))
    if TOKEN_NAME.sub("", text).strip():
        problem = f"must be token ids, or token names such as <a_1><b_7>, not {reprlib.repr(text)}"
        raise ValueError(f"{column} {problem}")
    return text


def _json_records(text: str, columns: list[str], name: str, spec: Catalogue) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := _trim(line)):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too large")
            raise SetupError(f"{name}, line {number}: not JSON ({problem})") from None
        record = record if isinstance(record, dict) else {columns[0]: record}
        for column in columns:
            if column not in record and column not in spec.defaults:
                hint = f"; {_how_to_default(spec, column)}" if column in spec.fields else ""
                raise SetupError(f"{name}, line {number}: has no key {column}{hint}")
        yield number, [record.get(column) for column in columns]


def _csv_records(text: str, columns: list[str], name: str) -> Records:
    """The delimiter is the one under which a header has the columns and no row has more cells."""
    csv.field_size_limit(1 << 30)
    top = text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    wanted = list(map(_heading, columns))
    headers = [
        (number, delimiter, headings)
        for number, line in enumerate(top, 1)
        for delimiter in _DELIMITERS
        if {*wanted} <= {*(headings := list(map(_heading, next(_reader(line, delimiter), []))))}
    ]
    if not headers:
        raise SetupError(
            f"{name}: no header names the column(s) {', '.join(columns)}; the first line is "
            f"{reprlib.repr(top[0])}. The pipeline file's `item` says which column holds the items"
        )
    faults = []
    for number, delimiter, headings in headers:
        if number == headers[0][0]:  # several delimiters fit a header of one column
            try:
                return iter(list(_cells(text, delimiter, number, headings, wanted)))
            except ValueError as error:
                faults.append(error)
    raise SetupError(f"{name}, {faults[0]}")


def _cells(
    text: str, delimiter: str, header: int, headings: list[str], wanted: list[str]
) -> Records:
    if twice := [column for column in wanted if headings.count(column) > 1]:
        raise ValueError(f"line {header}: two columns are called {twice[0]}")
    width = max(i for i, heading in enumerate(headings) if heading) + 1
    places = [headings.index(column) for column in wanted]
    lines = text.split("\n")
    reader = _reader("\n".join(lines[header:]), delimiter)
    line = header + 1
    for cells in reader:
        last = header + reader.line_num
        if last > line:  # it is right for a cell to span lines, if a quote really ends it
            _check_quotes("\n".join(lines[line - 1 : last]), delimiter, line)
        if any(map(_trim, cells[width:])):
            raise ValueError(f"line {line}: {len(cells)} cells under {width} heading(s)")
        if any(map(_trim, cells)):
            yield line, [cells[i] if i < len(cells) else "" for i in places]
        line = last + 1


def _check_quotes(row: str, delimiter: str, line: int) -> None:
    try:
        list(_reader(row, delimiter, strict=True))
    except csv.Error:
        raise ValueError(f"line {line}: a quote is left open, and would swallow rows") from None


def _reader(text: str, delimiter: str, strict: bool = False) -> Any:
    spaced = delimiter != "\t"
    return csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=strict
    )


def _heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", _trim(cell).lower())
