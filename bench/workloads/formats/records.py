"""The JSON objects of a trace's file, and checks of their fields that say where a fault is."""

import json
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from volery.common.userfiles import read_text
from volery.protos.api.errors import SetupError

MOST_TOKENS = 2**31 - 1


class Record(NamedTuple):
    fields: dict[str, Any]
    place: str

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self.place}: {message}")

    def has(self, name: str) -> bool:
        """Tables that are exported as JSON have null where a row lacks a field."""
        return self.fields.get(name) is not None

    def time(self, name: str, unit: str) -> float:
        if type(value := self._get(name)) not in (int, float) or not abs(value) < 1e20:
            raise self.error(f"{name} must be a number of {unit}, not {value!r:.40}")
        return value

    def length(self, name: str, least: int) -> int:
        value = self._get(name)
        if type(value) not in (int, float) or not least <= value <= MOST_TOKENS or value % 1:
            raise self.error(f"{name} must be a whole number, at least {least}, not {value!r:.40}")
        return int(value)

    def id(self, name: str) -> Hashable:
        if not _is_id(value := self._get(name)):
            raise self.error(f"{name} must be a whole number or a string, not {value!r:.40}")
        return value

    def hash_ids(self) -> list[Hashable]:
        ids = self._get("hash_ids")
        # The first test is for speed: a trace may have tens of millions of ids.
        if isinstance(ids, list) and (set(map(type, ids)) <= {int, str} or all(map(_is_id, ids))):
            return ids
        raise self.error("hash_ids must be a list of whole numbers or of strings")

    def children(self, name: str) -> list["Record"]:
        values = self._get(name)
        if not isinstance(values, list) or not all(isinstance(x, dict) for x in values):
            raise self.error(f"{name} must be a list of JSON objects")
        return [Record(x, f"{self.place}, {name}[{i}]") for i, x in enumerate(values)]

    def _get(self, name: str) -> Any:
        if name not in self.fields:
            raise self.error(f"{name} is missing")
        return self.fields[name]


def read_records(file: Path) -> Iterator[Record]:
    """One on each line, or a single one that is spread over the whole file."""
    text = read_text(file)
    lines = [x.lstrip("\ufeff").strip() for x in text.split("\n")]  # joined files keep their BOMs
    if next(filter(None, lines), "") == "{":
        yield Record(_whole_file(text, file), str(file))
        return
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        place = f"{file}, line {number}"
        if not isinstance(fields, dict):
            raise SetupError(f"{place}: not a JSON object; a trace has one on each line")
        yield Record(fields, place)


def _whole_file(text: str, file: Path) -> dict[str, Any]:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(
            f"{file}, line {getattr(error, 'lineno', 1)}: not valid JSON; "
            "a trace has one object on each line, or one in the whole file"
        ) from None


def _is_id(value: Any) -> bool:
    return type(value) in (int, str) or (type(value) is float and value.is_integer())
