"""Which part of a layer's heads and MLP columns a tensor-parallel rank holds."""

from typing import NamedTuple


class Shard(NamedTuple):
    rank: int
    num_ranks: int

    def of(self, length: int) -> slice:
        return slice(
            length * self.rank // self.num_ranks, length * (self.rank + 1) // self.num_ranks
        )

    def size(self, length: int) -> int:
        return len(range(length)[self.of(length)])


WHOLE = Shard(rank=0, num_ranks=1)
