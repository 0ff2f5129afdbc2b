"""A pool of pages, which are numbers. They are held, cached and evicted in *runs* of one or more,
and a run is known by its first page. Every run is in exactly one state:

    in use  one or more sequences hold it
    cached  nobody holds it, but its contents can be found; evicted least recently used first
    blank   nobody holds it, and it has no contents
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence


class Pages:
    def __init__(self, count: int) -> None:
        self.count, self.num_cached = count, 0
        self.holders = [0] * count
        self.times_taken = [0] * count  # while it stays the same, so does a page's published KV
        self._blank = list(reversed(range(count)))
        self._cached: OrderedDict[int, tuple[int, Callable[[int], None]]] = OrderedDict()

    @property
    def num_free(self) -> int:
        return len(self._blank) + self.num_cached

    @property
    def num_in_use(self) -> int:
        return self.count - self.num_free

    def take(self, size: int) -> list[int]:
        """A run with one holder. So many must be free."""
        while len(self._blank) < size:
            first, (_, evict) = next(iter(self._cached.items()))
            evict(first)
        run = [self._blank.pop() for _ in range(size)]
        for page in run:
            self.times_taken[page] += 1
        self.holders[run[0]] = 1
        return run

    def hold(self, first: int) -> None:
        self._uncache(first)
        self.holders[first] += 1

    def let_go(self, first: int) -> bool:
        """True if that was its last holder, who must now `cache` or `free` it."""
        self.holders[first] -= 1
        return not self.holders[first]

    def cache(
        self, first: int, size: int, evict: Callable[[int], None], wanted: bool = True
    ) -> None:
        """`evict` must free it. One that is not `wanted` goes before all others."""
        self._cached[first] = size, evict
        self._cached.move_to_end(first, last=wanted)
        self.num_cached += size

    def free(self, run: Sequence[int]) -> None:
        self._uncache(run[0])
        self._blank += reversed(run)

    def _uncache(self, first: int) -> None:
        if entry := self._cached.pop(first, None):
            self.num_cached -= entry[0]
