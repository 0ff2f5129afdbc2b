"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

Row = dict[str, Any]


class _InFull(Decimal):
    """A number, and so not quoted, that is written with no exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def csv_header(columns: Sequence[str]) -> str:
    """With a byte order mark, without which Excel misreads UTF-8."""
    return "\ufeff" + ",".join(columns) + "\r\n"


def csv_rows(columns: Sequence[str], rows: Iterable[Row]) -> str:
    """All text is quoted, so that it stays in one cell where a spreadsheet splits at semicolons."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_cell(row[name]) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run a cell that begins like a formula, also after a ; or a line break."""
    if isinstance(value, str):
        return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])", r"\1'", value)
    return _InFull(value) if isinstance(value, Decimal) else value
