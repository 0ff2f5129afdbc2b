"""Reads a catalogue from text, CSV, JSON Lines or Parquet, however it was saved."""

import hashlib
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from volery.common.pipelines.records import ABSENT, is_parquet, read_records, trim
from volery.protos.api.errors import SetupError, first_line
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.messages import CatalogueFile
from volery.protos.pipeline.schema import MAX_DIMENSIONS, Catalogue

_ID = r"-?\d+(?:\.0)?"  # pandas writes 7.0
_IDS = re.compile(rf"[\[(]?\s*{_ID}(?:[\s,;]+{_ID})*\s*[\])]?")
# How spreadsheets, R, pandas and databases write that a number is missing.
_NO_NUMBER = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"}
_TRUTHS = {"true": 1.0, "yes": 1.0, "t": 1.0, "false": 0.0, "no": 0.0, "f": 0.0}
_SEPARATED = re.compile(r"(?P<comma>.*,\d+)|(?P<point>[-+]?[1-9]\d{0,2}\.\d{3})")
_LARGEST_COMPONENT = 1e15  # of a vector, so that products stay finite
TOKEN_NAME = re.compile(r"<[^<>]+>")

Matrix = NDArray[np.float32]


@dataclass
class Rows:
    """A catalogue by columns. An item has one row for each of its semantic ids."""

    source: str  # the file's name, for messages
    lines: list[int] = field(default_factory=list)
    items: list[str] = field(default_factory=list)
    semantic_ids: list[Text] = field(default_factory=list)  # empty if the items are text
    fields: dict[str, list[Any]] = field(default_factory=dict)
    vectors: dict[str, Matrix] = field(default_factory=dict)  # the fields of that type

    def version(self) -> str:
        """A digest of the contents, which does not depend on how the file was saved."""
        digest = hashlib.sha256(msgpack.packb([self.items, self.semantic_ids, self.fields]))
        for matrix in self.vectors.values():
            digest.update(matrix.data)
        return digest.hexdigest()[:12]

    def fault(self, row: int, problem: str) -> SetupError:
        return _fault(self.source, self.lines[row], problem)


def parse_catalogue(
    spec: Catalogue,
    name: str,
    content: bytes | bytearray,
    vector_files: Mapping[str, Path] | None = None,
    last_wins: bool = False,
) -> Rows:
    """`name`'s ending gives the format. Of rows that repeat an item and its id, one stays.

    A field among `vector_files` has no column: its .npy file has a vector for each row.
    """
    apart = vector_files or {}
    rows = Rows(name, fields={column: [] for column in spec.fields if column not in apart})
    vectors = [column for column in rows.fields if spec.fields[column] == "vector"]
    columns = [spec.item, *([spec.semantic_id] if spec.semantic_id else []), *rows.fields]
    places: dict[object, int] = {}
    habits = {i: set[str]() for i, x in enumerate(columns) if spec.fields.get(x) == "number"}
    every_line = []
    for line, cells in read_records(CatalogueFile(name, content), columns, vectors):
        every_line.append(line)
        try:
            _add_row(rows, places, spec, line, cells, last_wins)
            _check_separators(habits, columns, cells)
        except ValueError as error:
            raise _fault(name, line, str(error)) from None
    if not rows.items:
        raise SetupError(f"{name} has no items")
    for column in vectors:
        rows.vectors[column] = _stacked(rows, column, rows.fields.pop(column))
    for column, file in apart.items():
        matrix = _read_vectors(file, name, len(every_line))
        repeats = len(rows.lines) < len(every_line)
        rows.vectors[column] = matrix[np.isin(every_line, rows.lines)] if repeats else matrix
    for column, matrix in rows.vectors.items():
        sound = (matrix.max(1) <= _LARGEST_COMPONENT) & (matrix.min(1) >= -_LARGEST_COMPONENT)
        if not sound.all():
            raise rows.fault(int(sound.argmin()), f"{column} holds NaN, or a number beyond 1e15")
    return rows


def _fault(name: str, line: int, problem: str) -> SetupError:
    return SetupError(f"{name}, {'row' if is_parquet(name) else 'line'} {line}: {problem}")


def _add_row(
    rows: Rows,
    places: dict[object, int],
    spec: Catalogue,
    line: int,
    cells: list[Any],
    last_wins: bool,
) -> None:
    if not (item := _text(spec.item, cells[0])):
        raise ValueError(f"{spec.item} is empty")
    semantic_id = _semantic_id(spec.semantic_id, cells[1]) if spec.semantic_id else None
    row = places.setdefault((item, str(semantic_id)) if semantic_id else item, len(rows.items))
    if row < len(rows.items) and not last_wins:
        return
    place = slice(row, row + 1)  # assigning to it replaces a row, or adds one at the end
    rows.lines[place], rows.items[place] = [line], [item]
    if semantic_id:
        rows.semantic_ids[place] = [semantic_id]
    for column, cell in zip(rows.fields, cells[-len(rows.fields) :], strict=False):
        rows.fields[column][place] = [_field(spec, column, cell)]


def _check_separators(habits: dict[int, set[str]], columns: list[str], cells: list[Any]) -> None:
    """Beside a decimal comma, 1.280 is most likely thousands. `habits` are by number column."""
    for i, seen in habits.items():
        if isinstance(cells[i], str) and (match := _SEPARATED.fullmatch(cells[i].strip())):
            seen.add(str(match.lastgroup))
            if len(seen) > 1:
                raise ValueError(
                    f"{columns[i]} has decimal commas, and a point that may mark thousands or a "
                    "fraction; write thousands with no separator"
                )


def _field(spec: Catalogue, column: str, cell: Any) -> str | float | Matrix:
    if spec.fields[column] == "vector":
        return _vector(column, cell)
    if cell is ABSENT and column not in spec.defaults:
        raise ValueError(f"has no key {column}; {_how_to_default(spec, column)}")
    text = "" if cell is ABSENT else _text(column, cell)
    if spec.fields[column] == "text":
        return text or spec.defaults.get(column, "")
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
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


def _text(column: str, cell: Any) -> str:
    if cell is ABSENT:
        raise ValueError(f"has no key {column}")
    if isinstance(cell, list | dict):
        raise ValueError(f"{column} must be text, not {reprlib.repr(cell)}")
    text = "" if cell is None else trim(str(cell))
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


def _vector(column: str, cell: Any) -> Matrix:
    """A list of numbers, or such a list as JSON, numpy or PostgreSQL writes it."""
    if cell is ABSENT:
        raise ValueError(f"has no key {column}")
    entries = re.findall(r"[^\s,;\[\](){}]+", cell) if isinstance(cell, str) else cell
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(entries, np.float32)
        if vector.ndim == 1 and 0 < len(vector) <= MAX_DIMENSIONS:
            return vector
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"{column} must be 1 to {MAX_DIMENSIONS:,} numbers, not {reprlib.repr(cell)}")


def _stacked(rows: Rows, column: str, vectors: list[Matrix]) -> Matrix:
    for row, vector in enumerate(vectors):
        if len(vector) != len(vectors[0]):
            problem = f"{column} has {len(vector)} numbers, and the first item's {len(vectors[0])}"
            raise rows.fault(row, problem)
    return np.stack(vectors)


def _read_vectors(file: Path, catalogue: str, count: int) -> Matrix:
    try:
        matrix = np.load(file)
    except (OSError, ValueError, EOFError) as error:
        raise SetupError(f"cannot read {file} as a .npy array: {first_line(error)}") from error
    fits = isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.dtype.kind in "fiu"
    if not fits or len(matrix) != count or not 0 < matrix.shape[1] <= MAX_DIMENSIONS:
        found = f"{matrix.dtype} {matrix.shape}" if isinstance(matrix, np.ndarray) else "an archive"
        raise SetupError(f"{file} holds {found}; {catalogue} needs {count:,} rows of numbers")
    return np.ascontiguousarray(matrix, np.float32)
