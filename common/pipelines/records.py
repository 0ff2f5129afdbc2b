"""Finds the cells of some columns in a file of text, CSV, JSON Lines or Parquet."""

import csv
import io
import json
import re
import reprlib
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from volery.common.userfiles import decode_text
from volery.protos.api.errors import SetupError, first_line
from volery.protos.pipeline.messages import CatalogueFile

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines: a spreadsheet may have a title above its header

ABSENT = object()  # the cell of a key that a JSON line lacks
Records = Iterator[tuple[int, list[Any]]]  # a line's number, and its cells in the wanted columns


class Extent(NamedTuple):
    lines: int
    bytes: int  # unpacked


def is_parquet(name: str) -> bool:
    return PurePath(name).suffix.lower() in (".parquet", ".pq")


def extent_of(file: CatalogueFile) -> Extent:
    """It is quick, and parses no row."""
    if not is_parquet(file.name):
        return Extent(max(file.content.count(b"\n"), file.content.count(b"\r")), len(file.content))
    about = _open_parquet(file).metadata
    groups = map(about.row_group, range(about.num_row_groups))
    return Extent(about.num_rows, sum(group.total_byte_size for group in groups))


def read_records(file: CatalogueFile, columns: list[str], vectors: Collection[str]) -> Records:
    """`vectors` are the columns that hold those."""
    name, ending = file.name, PurePath(file.name).suffix.lower()
    if is_parquet(name):
        return _parquet_records(file, columns, vectors)
    if ending not in (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", ""):
        raise SetupError(f"{name}: a catalogue is a .txt, .csv, .tsv, .jsonl or .parquet file")
    if not (text := decode_text(file.content, name)).strip():
        return iter(())
    if ending in (".csv", ".tsv"):
        return _csv_records(text, columns, name)
    if ending in (".jsonl", ".ndjson"):
        return _json_records(text, columns, name)
    if len(columns) > 1:
        raise SetupError(f"{name}: text has no column {columns[1]}; use CSV or JSON Lines")
    lines = enumerate(text.split("\n"), 1)
    return ((number, [item]) for number, line in lines if (item := trim(line)))


def trim(text: str) -> str:
    """Files that were joined end to end have byte order marks inside."""
    return text.strip().strip("\ufeff").strip()


def _open_parquet(file: CatalogueFile) -> Any:
    import pyarrow
    from pyarrow import parquet

    try:
        return parquet.ParquetFile(pyarrow.BufferReader(file.content))
    except (pyarrow.ArrowException, OSError) as error:
        raise SetupError(f"{file.name} is not whole Parquet: {first_line(error)}") from error


def _parquet_records(file: CatalogueFile, columns: list[str], vectors: Collection[str]) -> Records:
    """A single value is read as text, so that 19.99 in 32 bits is what it is in CSV."""
    import pyarrow

    def cells(name: str, column: Any) -> Any:
        if not column.type.num_fields:
            return column.cast(pyarrow.string()).to_pylist()
        return column.to_numpy(zero_copy_only=False) if name in vectors else column.to_pylist()

    reader = _open_parquet(file)
    stored = {_heading(name): name for name in reader.schema_arrow.names}
    if missing := [column for column in columns if _heading(column) not in stored]:
        found = ", ".join(stored.values())[:200]
        raise SetupError(f"{file.name} has no column {missing[0]}; it has {found}")
    names, number = [stored[_heading(column)] for column in columns], 0
    try:
        for batch in reader.iter_batches(4096, columns=list({*names}), use_threads=False):
            table = [cells(x, batch.column(name)) for x, name in zip(columns, names, strict=True)]
            for row in zip(*table, strict=True):
                yield (number := number + 1), list(row)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SetupError(f"{file.name}, after row {number}: {first_line(error)}") from error


def _json_records(text: str, columns: list[str], name: str) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := trim(line)):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "too large")
            raise SetupError(f"{name}, line {number}: not JSON ({problem})") from None
        record = record if isinstance(record, dict) else {columns[0]: record}
        yield number, [record.get(column, ABSENT) for column in columns]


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
        if any(map(trim, cells[width:])):
            raise ValueError(f"line {line}: {len(cells)} cells under {width} heading(s)")
        if any(map(trim, cells)):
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
    return re.sub(r"[\s-]+", "_", trim(cell).lower())
