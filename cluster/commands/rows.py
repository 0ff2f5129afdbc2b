"""Prints rows as a table, JSON or CSV. In each, text that users wrote stays text."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Row = dict[str, Any]


def print_json(value: object) -> None:
    print(json.dumps(value, default=float))


def print_csv(columns: Sequence[str], rows: Iterable[Row]) -> None:
    """UTF-8 with a byte order mark, without which Excel misreads it. All text is quoted, so that it
    stays in one cell where a spreadsheet splits at semicolons."""
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    sys.stdout.write("\ufeff" + ",".join(columns) + "\r\n")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_inert(row[name]) for name in columns] for row in rows)


def print_table(columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Wider than the terminal if need be: a figure is never cut short."""
    table = Table(*(name.replace("_", " ") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(row[name])) for name in columns))
    Console(width=1000).print(table)


def _inert(value: object) -> object:
    """A spreadsheet would run a cell that begins like a formula, also after a ; or a line break."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])", r"\1'", value)


def _printable(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{value.normalize():,f}"
    text = "-" if value is None or value == "" else str(value)
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
