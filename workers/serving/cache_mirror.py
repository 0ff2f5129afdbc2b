"""The engine's caches as of the last step sent, so that a snapshot need not wait for one."""

from array import array

from volery.protos.wire.frames import CACHES, CacheChanges


class CacheMirror:
    def __init__(self) -> None:
        self._hashes: list[set[int]] = [set() for _ in CACHES]
        self._serials = [0 for _ in CACHES]

    def apply(self, changes: CacheChanges) -> None:
        self._serials[changes.place] = changes.serial
        self._hashes[changes.place].difference_update(array("Q", changes.evicted))
        self._hashes[changes.place].update(array("Q", changes.stored))

    def snapshot(self) -> list[CacheChanges]:
        return [
            CacheChanges(serial, array("Q", hashes).tobytes(), whole=True, place=place)
            for place, serial, hashes in zip(CACHES, self._serials, self._hashes, strict=True)
        ]
