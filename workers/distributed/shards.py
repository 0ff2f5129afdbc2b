"""Which part of a layer's heads and MLP columns a tensor-parallel rank holds."""

from typing import NamedTuple


class Shard(NamedTuple):
    rank: int
    num_ranks: int

    def of(self, length: int) -> slice:
        """Ranks that outnumber the KV heads each have a copy of one."""
        start = length * self.rank // self.num_ranks
        return slice(start, max(length * (self.rank + 1) // self.num_ranks, start + 1))

    def size(self, length: int) -> int:
        return len(range(length)[self.of(length)])


WHOLE = Shard(rank=0, num_ranks=1)
