"""The disk tier's files.

    FOLDER/v1-FINGERPRINT/N/KEY-PARENT-NAME-PAGES

A worker takes the first N that no other has locked. A file is a block's or an extra's pages, and
then their checksum. Nothing is synced, since a file that a crash has torn is only a miss.
"""

import contextlib
import itertools
import logging
import os
import re
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from torch import Tensor

from volery.protos.api.errors import SetupError
from volery.workers.kv.tiers.copies import Item
from volery.workers.kv.tiers.stores import CHECKSUM_BYTES, checksum, contents_of
from volery.workers.kv.tiers.tier import Label, Tier

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32}|)-([0-9a-f]{16})-([0-9]{1,9})")


class DiskStore:
    def __init__(self, folder: str, fingerprint: bytes) -> None:
        """Raises SetupError."""
        own = Path(folder).expanduser() / f"v{FORMAT_VERSION}-{fingerprint.hex()}"
        try:
            own.mkdir(0o700, parents=True, exist_ok=True)  # KV tells of the prompts that it is of
            for number in itertools.count():
                self._folder = own / str(number)
                self._lock = FileLock(own / f"{number}.lock", blocking=False, thread_local=False)
                with contextlib.suppress(Timeout):
                    self._lock.acquire()
                    break
            self._folder.mkdir(exist_ok=True)
            self._found = self._list()
        except OSError as error:
            raise SetupError(f"disk_kv: cannot use {folder}: {error.strerror}") from error

    def room(self, row_bytes: int) -> int:
        """The pages that it has, and those that the disk has room for."""
        free = shutil.disk_usage(self._folder).free
        return free // row_bytes + sum(label.size for label in self._found)

    def restore(self, tier: Tier, sizes: Iterable[int]) -> None:
        """Enter what an earlier worker has left. What cannot be reached, or does not fit, goes."""
        found, self._found, children = self._found, [], defaultdict(list)
        for label in (x for x in found if x.size in sizes):
            children[label.parent].append(label)
        reached = children.pop(b"", [])
        for label in reached:  # which grows
            reached += children.pop(label.key, [])
        for label in reached:
            is_wanted = (
                label.key not in tier.entries and tier.num_used + label.size <= tier.num_slots
            )
            if is_wanted and (entry := tier.expect(label)):
                tier.settle(entry, True)
        for label in found:
            tier.touch(label.key)
        kept = {entry.label for entry in tier.entries.values()}
        self.delete(label for label in found if label not in kept)

    def read(self, items: Sequence[Item], rows: Tensor) -> list[bool]:
        return list(map(self._read, (x.entry.label for x in items), contents_of(items, rows)))

    def write(self, items: Sequence[Item], rows: Tensor) -> None:
        labels = [item.entry.label for item in items]
        try:
            for label, contents in zip(labels, contents_of(items, rows), strict=True):
                with self._path(label).open("wb") as file:
                    file.write(contents)
                    file.write(checksum(label.key, contents))
        except OSError as error:
            logger.warning("the disk tier takes nothing for a while: %s", error.strerror)
            self.delete(labels)
            with contextlib.suppress(OSError):  # it may have been cleared away
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
            raise

    def delete(self, labels: Iterable[Label]) -> None:
        for label in labels:
            with contextlib.suppress(OSError):
                self._path(label).unlink()

    def close(self) -> None:
        self._lock.release()

    def _read(self, label: Label, contents: memoryview) -> bool:
        try:
            with self._path(label).open("rb") as file:
                file.readinto(contents)
                stored = file.read(CHECKSUM_BYTES + 1)
                _drop_from_page_cache(file.fileno())
                return stored == checksum(label.key, contents)
        except OSError:
            return False

    def _list(self) -> list[Label]:
        """The oldest first."""
        with os.scandir(self._folder) as files:
            named = [(x.stat().st_mtime_ns, m) for x in files if (m := _NAME.fullmatch(x.name))]
        return [
            Label(bytes.fromhex(m[1]), bytes.fromhex(m[2]), int(m[3], 16), int(m[4]))
            for _, m in sorted(named, key=lambda x: x[0])
        ]

    def _path(self, label: Label) -> Path:
        key, parent, name, size = label
        return self._folder / f"{key.hex()}-{parent.hex()}-{name:016x}-{size}"


def _drop_from_page_cache(descriptor: int) -> None:
    """The next file then reuses its pages. In a virtual machine, touching new ones can take longer
    than the disk does."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it is only advice
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
