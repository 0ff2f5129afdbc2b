"""Traces of requests, alone or in conversations. A prompt is given as the ids of its blocks."""

import functools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Row(NamedTuple):
    seconds: float  # from the first request; for a turn, when its conversation starts
    input_length: int
    output_length: int
    blocks: list[int]  # equal ids are equal tokens; the last block may be partial
    tenant: str = ""
    bid: int = 0  # in micro-credits
    conversation: int | None = None
    # A turn is sent `pause` seconds after these earlier turns of its conversation have all ended.
    # They are counted from 0. There are several where sub-agents have worked side by side.
    after: tuple[int, ...] = ()
    pause: float = 0


@dataclass(frozen=True)
class Trace:
    rows: list[Row]  # in order of `seconds`
    block_size: int

    @property
    def longest(self) -> int:
        return max(row.input_length + row.output_length for row in self.rows)

    @property
    def working_set(self) -> int:
        """The tokens of its distinct blocks."""
        return self.block_size * len({block for row in self.rows for block in row.blocks})

    @property
    def num_conversations(self) -> int:
        return len({row.conversation for row in self.rows} - {None})

    def only(self, keep: Callable[[Row], bool]) -> "Trace":
        """A turn that followed one that is left out follows what that one did."""
        stand_ins: dict[int, list[tuple[int, ...]]] = {}  # for each old turn, the new ones
        num_kept: Counter[int] = Counter()
        rows = []
        for row in self.rows:
            if (name := row.conversation) is not None:
                turns = stand_ins.setdefault(name, [])
                row = row._replace(after=tuple(sorted({x for i in row.after for x in turns[i]})))
                turns.append((num_kept[name],) if keep(row) else row.after)
                num_kept[name] += keep(row)
            if keep(row):
                rows.append(row)
        return Trace(rows, self.block_size)

    def with_pauses(self, scale: float = 1, longest: float = math.inf) -> "Trace":
        rows = [row._replace(pause=min(row.pause * scale, longest)) for row in self.rows]
        return Trace(rows, self.block_size)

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
        """The same arrivals, spread over so long. Those that came together still do.

        Conversations start at other times, and keep their pauses.
        """
        factor = seconds / self.rows[-1].seconds if self.rows[-1].seconds else 0
        rows = [row._replace(seconds=row.seconds * factor) for row in self.rows]
        return Trace(rows, self.block_size)


def token_ids(row: Row, block_size: int) -> list[int]:
    """A prompt that a real model can take."""
    return [x for block in row.blocks for x in _block_tokens(block, block_size)][: row.input_length]


@functools.lru_cache(1 << 14)
def _block_tokens(block: int, size: int) -> list[int]:
    return random.Random(str(block)).choices(range(16, 256), k=size)  # any vocabulary has these
