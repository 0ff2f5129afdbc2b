"""The names of what a cache holds, and how they have changed since the routers were told."""

from array import array

from volery.protos.wire.frames import CacheChanges, Place


class ChangeLog:
    def __init__(self, place: Place = Place.DEVICE) -> None:
        self.held: set[int] = set()
        self._place = place
        self._stored: set[int] = set()  # neither of these outgrows the cache
        self._evicted: set[int] = set()
        self._serial = 0

    def add(self, name: int) -> None:
        self.held.add(name)
        _note(name, self._stored, self._evicted)

    def remove(self, name: int) -> None:
        self.held.discard(name)
        _note(name, self._evicted, self._stored)

    def take(self) -> CacheChanges | None:
        if not self._stored and not self._evicted:
            return None
        stored, evicted = (array("Q", names).tobytes() for names in (self._stored, self._evicted))
        self._stored, self._evicted, self._serial = set(), set(), self._serial + 1
        return CacheChanges(self._serial, stored, evicted, place=self._place)


def _note(name: int, changes: set[int], opposite: set[int]) -> None:
    if name in opposite:
        opposite.remove(name)
    else:
        changes.add(name)
