"""Prints rows as a table, JSON or CSV. In each, text that users wrote stays text."""

import json
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal

from rich.console import Console
from rich.table import Table
from rich.text import Text

from volery.common.spreadsheets import Row, csv_header, csv_rows


def print_json(value: object) -> None:
    print(json.dumps(value, default=float))


def print_csv(columns: Sequence[str], rows: Iterable[Row]) -> None:
    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    sys.stdout.write(csv_header(columns))
    sys.stdout.writelines(csv_rows(columns, [row]) for row in rows)


def print_table(columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Wider than the terminal if need be: a figure is never cut short."""
    table = Table(*(name.replace("_", " ") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(row[name])) for name in columns))
    Console(width=1000).print(table)


def _printable(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{value.normalize():,f}"
    text = "-" if value is None or value == "" else str(value)
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
