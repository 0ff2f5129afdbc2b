"""The places that a copy reads and writes. Pages travel as the rows of one int64 tensor."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor
from xxhash import xxh3_128

from volery.workers.devices import DeviceEvent
from volery.workers.kv.cache import KVCache
from volery.workers.kv.tiers.copies import Item

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = 16


class Source(Protocol):
    def read(self, items: Sequence[Item], rows: Tensor) -> list[bool]:
        """Whether each was there, and sound."""


class Store(Source, Protocol):
    def write(self, items: Sequence[Item], rows: Tensor) -> None:
        """Raises OSError."""


def checksum(key: bytes, contents: memoryview) -> bytes:
    """It covers the key, so that sound contents under another name fail too."""
    (digest := xxh3_128(key)).update(contents)
    return digest.digest()


def contents_of(items: Sequence[Item], rows: Tensor) -> Iterator[memoryview]:
    """Each item's bytes within `rows`, which are on the host."""
    flat, at = rows.numpy().reshape(-1).view("uint8").data, 0
    for item in items:
        yield flat[at : (at := at + 8 * item.entry.label.size * rows.shape[1])]


class DeviceStore:
    def __init__(self, cache: KVCache) -> None:
        self.device = cache.layout.device
        self._parts = [x.flatten(2).view(torch.int64).transpose(0, 1) for x in cache.paged_tensors]
        self._widths = [2 * x.shape[2] for x in self._parts]
        self.row_words = sum(self._widths)

    def read(self, items: Sequence[Item], rows: Tensor) -> list[bool]:
        pages = self._pages(items)
        near = (
            rows
            if rows.device.type == self.device.type
            else rows.new_empty(rows.shape, device=self.device)
        )
        for part, columns in zip(self._parts, near.split(self._widths, dim=1), strict=True):
            columns.unflatten(1, (2, -1)).copy_(part.index_select(0, pages))
        if near is not rows:
            rows.copy_(near)
        DeviceEvent(self.device).wait()
        return [True] * len(items)

    def write(self, items: Sequence[Item], rows: Tensor) -> None:
        pages, near = self._pages(items), rows.to(self.device)
        for part, columns in zip(self._parts, near.split(self._widths, dim=1), strict=True):
            part.index_copy_(0, pages, columns.unflatten(1, (2, -1)))
        DeviceEvent(self.device).wait()

    def _pages(self, items: Sequence[Item]) -> Tensor:
        pages = [page for item in items for page in item.pages]
        return torch.tensor(pages, dtype=torch.long, device=self.device)


class HostStore:
    def __init__(self, num_slots: int, row_words: int, for_gpu: bool) -> None:
        self._rows = torch.empty(num_slots, row_words, dtype=torch.int64)
        if for_gpu:
            self._pin(self._rows)

    def read(self, items: Sequence[Item], rows: Tensor) -> list[bool]:
        for own, theirs in self._runs(items):
            rows[theirs].copy_(self._rows[own])
        return [True] * len(items)

    def write(self, items: Sequence[Item], rows: Tensor) -> None:
        for own, theirs in self._runs(items):
            self._rows[own].copy_(rows[theirs])

    def _pin(self, rows: Tensor) -> None:
        """torch's own pinned memory would be rounded up to a power of two."""
        runtime = torch.cuda.cudart()
        if not int(runtime.cudaHostRegister(rows.data_ptr(), rows.nbytes, 0)):
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(rows.data_ptr()))
            return
        logger.error("FALLING BACK to a host tier that is not pinned, which is slower")
        with contextlib.suppress(RuntimeError):  # the next launch reports the error, and clears it
            torch.ones(1, device="cuda")

    def _runs(self, items: Sequence[Item]) -> Iterator[tuple[slice, slice]]:
        """Slots that follow each other take one copy."""
        slots, first = [x for item in items for x in item.entry.slots[: item.entry.label.size]], 0
        for end in range(1, len(slots) + 1):
            if end == len(slots) or slots[end] != slots[end - 1] + 1:
                yield slice(slots[first], slots[end - 1] + 1), slice(first, end)
                first = end
