"""Which part of a layer's heads and MLP columns a tensor-parallel rank holds."""

from typing import NamedTuple

from volery.kernels.quantised import GROUP


class Shard(NamedTuple):
    rank: int
    num_ranks: int

    def of(self, length: int) -> slice:
        """Ranks that outnumber the KV heads each have a copy of one."""
        start = length * self.rank // self.num_ranks
        return slice(start, max(length * (self.rank + 1) // self.num_ranks, start + 1))

    def in_groups(self, length: int) -> slice:
        """Of an MLP's columns. If it can be, it is whole groups of quantised weights."""
        groups, rest = divmod(length, GROUP)
        if rest or groups < self.num_ranks:
            return self.of(length)
        own = self.of(groups)
        return slice(own.start * GROUP, own.stop * GROUP)

    def size(self, length: int) -> int:
        return len(range(length)[self.of(length)])


WHOLE = Shard(rank=0, num_ranks=1)
