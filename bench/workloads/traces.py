"""Request traces in Mooncake's format, which gives each prompt as the ids of its blocks."""

import functools
import itertools
import json
import math
import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from volery.common.userfiles import read_text
from volery.protos.api.errors import SetupError

USUAL_BLOCK_SIZE = 512
_MOST_TOKENS = 2**31 - 1
_FIELDS = "timestamp", "input_length", "output_length", "hash_ids"


class Row(NamedTuple):
    seconds: float  # from the first request
    input_length: int
    output_length: int
    blocks: list[int]  # equal ids are equal tokens; the last block may be partial
    tenant: str = ""
    bid: int = 0  # in micro-credits


@dataclass(frozen=True)
class Trace:
    rows: list[Row]  # in order of arrival
    block_size: int

    @property
    def longest(self) -> int:
        return max(row.input_length + row.output_length for row in self.rows)

    @property
    def working_set(self) -> int:
        """The tokens of its distinct blocks."""
        return self.block_size * len({block for row in self.rows for block in row.blocks})

    def scaled(self, block_size: int) -> "Trace":
        """The same sharing with shorter blocks, and outputs shortened alike."""

        def scale(tokens: int) -> int:
            return -(-tokens * block_size // self.block_size)

        rows = [
            row._replace(
                input_length=scale(row.input_length), output_length=scale(row.output_length)
            )
            for row in self.rows
        ]
        return Trace(rows, block_size)

    def stretched(self, seconds: float) -> "Trace":
        """The same arrivals, spread over so long. Those that came together still do."""
        factor = seconds / self.rows[-1].seconds if self.rows[-1].seconds else 0
        rows = [row._replace(seconds=row.seconds * factor) for row in self.rows]
        return Trace(rows, self.block_size)


def token_ids(row: Row, block_size: int) -> list[int]:
    """A prompt that a real model can take."""
    return [x for block in row.blocks for x in _block_tokens(block, block_size)][: row.input_length]


@functools.lru_cache(1 << 14)
def _block_tokens(block: int, size: int) -> list[int]:
    return random.Random(str(block)).choices(range(16, 256), k=size)  # any vocabulary has these


def read_trace(file: Path) -> Trace:
    """JSON Lines of `timestamp` (ms), `input_length`, `output_length` and `hash_ids`."""
    lines = {}
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            if line := line.lstrip("\ufeff").strip():  # files that were joined each keep their BOM
                lines[number] = _parse(line)
        except ValueError as error:
            raise SetupError(f"{file}, line {number}: {error}") from None
    if not lines:
        raise SetupError(f"{file} has no requests")

    block_size = _block_size([(length, len(ids)) for _, length, _, ids in lines.values()])
    numbers: dict[Hashable, int] = {}
    first, rows = min(timestamp for timestamp, *_ in lines.values()), []
    for number, (timestamp, length, output_length, ids) in lines.items():
        if not _covers(length, len(ids), block_size):
            raise SetupError(
                f"{file}, line {number}: {len(ids)} hash_ids do not cover an input_length of "
                f"{length} in the trace's blocks of {block_size} tokens"
            )
        unlisted = [object()] * (len(ids) * block_size < length)
        blocks = [numbers.setdefault(x, len(numbers)) for x in ids + unlisted]
        rows.append(Row((timestamp - first) / 1000, length, max(output_length, 1), blocks))
    return Trace(sorted(rows, key=lambda row: row.seconds), block_size)


def _parse(line: str) -> tuple[float, int, int, list[Hashable]]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ValueError("not a JSON object; a trace has one on each line")
    if missing := [name for name in _FIELDS if name not in row]:
        raise ValueError(f"{missing[0]} is missing")
    ids = row["hash_ids"]
    if not isinstance(ids, list) or not all(map(_is_id, ids)):
        raise ValueError("hash_ids must be a list of whole numbers or of strings")
    return _timestamp(row), _length(row, "input_length", 1), _length(row, "output_length", 0), ids


def _is_id(value: Any) -> bool:
    return type(value) in (int, str) or (type(value) is float and value.is_integer())


def _timestamp(row: dict[str, Any]) -> float:
    if type(value := row["timestamp"]) not in (int, float) or not abs(value) < 1e20:
        raise ValueError(f"timestamp must be a number of milliseconds, not {value!r:.40}")
    return value


def _length(row: dict[str, Any], name: str, least: int) -> int:
    value = row[name]
    if type(value) not in (int, float) or not least <= value <= _MOST_TOKENS or value % 1:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r:.40}")
    return int(value)


def _covers(length: int, count: int, block_size: int) -> bool:
    """Some traces leave out the last, partial block."""
    return length // block_size <= count <= math.ceil(length / block_size)


def _block_size(rows: list[tuple[int, int]]) -> int:
    """The power of two that fits the most rows, so that one faulty row is the one reported."""
    sizes = [USUAL_BLOCK_SIZE, *(2**i for i in range(14))]

    def fitting(size: int) -> int:
        with_last = sum(count == -(-length // size) for length, count in rows)
        return max(with_last, sum(count == length // size for length, count in rows))

    return max(sizes, key=fitting)


def multi_turn() -> Trace:
    """16 conversations of 6 turns, which open with 256 tokens and grow by 64; 8 tokens out"""
    draws, ids = random.Random(0), itertools.count()
    histories = [[next(ids) for _ in range(12)] for _ in range(16)]
    rows: list[Row] = []
    for _ in range(6):
        for half in (histories[:8], histories[8:]):  # so that no turn follows its last too closely
            for history in draws.sample(half, len(half)):
                history += [next(ids) for _ in range(4)]
                rows.append(Row(len(rows), 16 * len(history), 8, history.copy()))
    return Trace(rows, 16)


def few_shot() -> Trace:
    """128 requests over 16 prefixes of 512 tokens, in random order; 16 own tokens, 8 out"""
    groups = random.Random(0).sample(range(16), 128, counts=[8] * 16)
    return _grouped(groups, output_length=8)


def tight() -> Trace:
    """8 interleaved groups of 16; 512 shared + 16 own tokens, 16 out"""
    return _grouped([*range(8)] * 16, output_length=16)


def _grouped(groups: list[int], output_length: int) -> Trace:
    rows = [
        Row(i, 528, output_length, [*range(32 * group, 32 * group + 32), -1 - i])
        for i, group in enumerate(groups)
    ]
    return Trace(rows, 16)


BUILT_IN: dict[str, Callable[[], Trace]] = {
    make.__name__.replace("_", "-"): make for make in (multi_turn, few_shot, tight)
}
