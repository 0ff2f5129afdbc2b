"""The engine's prefix cache as of the last step sent, so that a snapshot need not wait for one."""

from array import array

from volery.protos.wire.frames import CacheChanges


class CacheMirror:
    def __init__(self) -> None:
        self._hashes: set[int] = set()
        self._serial = 0

    def apply(self, changes: CacheChanges) -> None:
        self._serial = changes.serial
        self._hashes.difference_update(array("Q", changes.evicted))
        self._hashes.update(array("Q", changes.stored))

    def snapshot(self) -> CacheChanges:
        return CacheChanges(self._serial, array("Q", self._hashes).tobytes(), whole=True)
