"""Carries out copies, on threads and CUDA streams of its own.

Each pair of places has a lane, so that a slow disk or peer holds up no other copy.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from torch import Tensor

from volery.protos.wire.frames import Place
from volery.workers.devices import DeviceEvent, beside_the_steps
from volery.workers.kv.tiers.copies import Copy, Item
from volery.workers.kv.tiers.disk import DiskStore
from volery.workers.kv.tiers.peers import PeerStore
from volery.workers.kv.tiers.stores import DeviceStore, HostStore, Source, Store, contents_of
from volery.workers.kv.tiers.tier import State, Tier

logger = logging.getLogger(__name__)

_PIECE_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}  # the first stays in a CPU's cache
_FETCHES_AT_ONCE = 4
STAGING_BYTES = (5 + _FETCHES_AT_ONCE) * _PIECE_BYTES["cuda"]


class Mover:
    def __init__(self, device: DeviceStore, host: HostStore | None, disk: DiskStore | None) -> None:
        self.ended: SimpleQueue[Copy] = SimpleQueue()
        self._device, self._disk = device, disk
        stores = {Place.DEVICE: device, Place.HOST: host, Place.DISK: disk}
        self._stores: dict[Place, Store] = {at: x for at, x in stores.items() if x}
        self._piece_rows = _PIECE_BYTES[device.device.type] // (8 * device.row_words)
        self._lanes: dict[tuple[Place, Place], ThreadPoolExecutor] = {}

    def start(self, copy: Copy) -> None:
        """It waits for all that this thread has queued on the device."""
        # A tier has one writer, so that a file's deletion and its next writing keep their order.
        ends = copy.source if copy.target is Place.DEVICE else Place.DEVICE, copy.target
        if ends not in self._lanes:
            threads = _FETCHES_AT_ONCE if ends[0] is Place.PEER else 1
            self._lanes[ends] = ThreadPoolExecutor(threads, "kv")
        self._lanes[ends].submit(self._run, copy, DeviceEvent(self._device.device))

    def read(self, tiers: Mapping[Place, Tier], key: bytes) -> memoryview | None:
        """For a peer, from any thread."""
        for place, tier in tiers.items():
            if entry := tier.ready(key):
                items = [Item(entry)]
                rows = torch.empty(entry.label.size, self._device.row_words, dtype=torch.int64)
                with beside_the_steps(rows.device):
                    (found,) = self._stores[place].read(items, rows)
                if found and entry.state is State.READY:
                    return next(contents_of(items, rows))
        return None

    def close(self) -> None:
        """It waits for the copies that are under way."""
        for lane in self._lanes.values():
            lane.shutdown()
        if self._disk:
            self._disk.close()

    def _run(self, copy: Copy, queued: DeviceEvent) -> None:
        try:
            queued.wait()
            start = time.perf_counter()
            if self._disk:
                self._disk.delete(copy.deletions)
            with beside_the_steps(self._device.device), self._source(copy) as source:
                for items in self._pieces(copy):
                    self._move(copy, source, items)
            copy.seconds = time.perf_counter() - start
        except OSError:
            copy.target_failed = True
        except Exception:
            logger.exception("a copy of KV failed, so that KV will be computed again")
        finally:
            self.ended.put(copy)

    def _source(self, copy: Copy) -> contextlib.AbstractContextManager[Source]:
        if copy.source is not Place.PEER:
            return contextlib.nullcontext(self._stores[copy.source])
        assert copy.peer
        return contextlib.closing(PeerStore(copy.peer, copy.items))

    def _pieces(self, copy: Copy) -> Iterator[list[Item]]:
        piece, size = [], 0
        for item in copy.items:
            if not copy.is_wanted:
                return
            if item.is_intact():
                piece.append(item)
                size += item.entry.label.size
            if size >= self._piece_rows and piece:
                yield piece
                piece, size = [], 0
        if piece:
            yield piece

    def _move(self, copy: Copy, source: Source, items: list[Item]) -> None:
        sizes = [item.entry.label.size for item in items]
        rows = self._staging(sum(sizes), {copy.source, copy.target})
        found = source.read(items, rows)
        if copy.source is Place.DISK:
            copy.damaged += [item.entry for item, x in zip(items, found, strict=True) if not x]
        sound = [x and item.is_intact() for item, x in zip(items, found, strict=True)]
        if not all(sound):
            items = [item for item, x in zip(items, sound, strict=True) if x]
            rows = rows[torch.tensor(sound).repeat_interleave(torch.tensor(sizes))]
        self._stores[copy.target].write(items, rows)
        copy.arrived.update(item.entry.label.key for item in items)

    def _staging(self, count: int, ends: set[Place]) -> Tensor:
        device, shape = self._device.device, (count, self._device.row_words)
        if ends == {Place.DEVICE, Place.HOST}:
            return torch.empty(shape, dtype=torch.int64, device=device)
        return torch.empty(shape, dtype=torch.int64, pin_memory=device.type == "cuda")
