"""Gives a trace's blocks small numbers, whatever names its file has for them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable


class BlockIds:
    def __init__(self) -> None:
        self._unused = itertools.count()
        self._scopes: dict[Hashable, dict[Hashable, int]] = defaultdict(
            lambda: defaultdict(self._unused.__next__)
        )

    def named(self, names: list[Hashable], scope: Hashable = None) -> list[int]:
        """Equal names are the same block only within one scope."""
        return list(map(self._scopes[scope].__getitem__, names))

    def padded(self, blocks: list[int], tokens: int, block_size: int) -> list[int]:
        """As many as cover `tokens`. Those that had to be added are shared with nobody."""
        count = -(-tokens // block_size)
        return [*blocks[:count], *itertools.islice(self._unused, max(count - len(blocks), 0))]
