"""An engine's KV tiers: it makes them, and starts their copies in order with the steps."""

import contextlib
import logging
import time
from functools import partial
from queue import Empty, SimpleQueue

import torch

from volery.protos.api.errors import SetupError
from volery.protos.api.request import KvPeer
from volery.protos.wire.frames import Bequest, Place
from volery.workers.engine.execution.runner import ModelRunner
from volery.workers.engine.scheduling.output import SchedulerOutput
from volery.workers.host import usable_memory
from volery.workers.kv.layout import KVLayout
from volery.workers.kv.pool import block_bytes
from volery.workers.kv.tiers.copies import Copy, Item
from volery.workers.kv.tiers.disk import DiskStore
from volery.workers.kv.tiers.fingerprint import fingerprint
from volery.workers.kv.tiers.mover import STAGING_BYTES, Mover
from volery.workers.kv.tiers.peers import PeerServer, list_share
from volery.workers.kv.tiers.planner import Tiers
from volery.workers.kv.tiers.saves import INHERITED_SHARE
from volery.workers.kv.tiers.stores import DeviceStore, HostStore
from volery.workers.kv.tiers.tier import Entry, Label, Tier
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

logger = logging.getLogger(__name__)

_POLL_S = 0.005  # for new requests, while there is nothing to do but wait for a copy
_USUAL_DISK_POOLS = 16


def tier_bytes(decoder: Decoder, options: EngineOptions) -> int:
    """What the tiers take of the device's memory. Raises SetupError."""
    if not options.has_tiers:
        return 0
    options.check_ranks(decoder.tp_group.size if decoder.tp_group else 1)
    layout = KVLayout.of_engine(decoder, options)
    size = options.host_kv_tokens // layout.block_size * block_bytes(layout, decoder.config.pages)
    if size > (free := usable_memory().free_bytes):
        raise SetupError(
            f"host_kv_tokens {options.host_kv_tokens} needs {size / 1e9:.1f} GB, and "
            f"{free / 1e9:.1f} GB are free"
        )
    return STAGING_BYTES if decoder.on_gpu else size


class Transfers:
    """Only `serve` and `inherit` are for other threads than the engine's."""

    def __init__(self, runner: ModelRunner, options: EngineOptions) -> None:
        """Raises SetupError."""
        self._runner, self._blocks = runner, (blocks := runner.cache.blocks)
        device, plan = DeviceStore(runner.cache), runner.decoder.config.pages
        self._fingerprint = own = fingerprint(
            runner.decoder, runner.cache.layout, options.quantization
        )
        self._token_pages = (plan.has_full_layers + plan.num_window_tables) / options.block_size
        tiers, host, disk = {}, None, None
        if slots := int(options.host_kv_tokens * self._token_pages):
            tiers[Place.HOST] = Tier(Place.HOST, slots)
            host = HostStore(slots, device.row_words, runner.decoder.on_gpu)
        if options.disk_kv:
            disk = DiskStore(options.disk_kv, own)
            tokens = options.disk_kv_tokens or _USUAL_DISK_POOLS * runner.cache.num_tokens
            slots = int(tokens * self._token_pages)
            if not options.disk_kv_tokens:
                slots = min(slots, disk.room(8 * device.row_words) // 10)  # a node may have 8
            tiers[Place.DISK] = Tier(Place.DISK, slots)
            disk.restore(tiers[Place.DISK], (blocks.block_pages, blocks.extra_pages))
        self.mover = Mover(device, host, disk)
        self.tiers = Tiers(blocks, tiers, own, time.monotonic)
        self._num_under_way = 0
        self._inherited: SimpleQueue[tuple[KvPeer, list[Label]]] = SimpleQueue()

    @classmethod
    def of(cls, runner: ModelRunner, options: EngineOptions) -> "Transfers | None":
        if not options.has_tiers:
            return None
        if not copies_are_exact(runner):
            logger.error("FALLING BACK to no KV tiers: a page came back changed from the host")
            return None
        return cls(runner, options)

    @property
    def busy(self) -> bool:
        return bool(self._num_under_way or self._blocks.has_used or self._inherited.qsize())

    def tokens(self, place: Place) -> int:
        """That a tier has room for."""
        tier = self.tiers.tiers.get(place)
        return round(tier.num_slots / self._token_pages) if tier else 0

    def collect(self, wait: bool = False) -> None:
        with contextlib.suppress(Empty):
            while self._num_under_way:
                self.tiers.end(self.mover.ended.get(wait, _POLL_S))
                self._num_under_way, wait = self._num_under_way - 1, False

    def start_loads(self, work: SchedulerOutput) -> SchedulerOutput:
        """Before the step runs. Its state copies may read pages that a load is about to write."""
        if not (copies := self.tiers.take_loads()):
            return work
        self._runner.copy_states(work.copies)
        self._start(copies)
        return work._replace(copies=())

    def start_saves(self) -> None:
        copies = self.tiers.saves.take()
        while self._inherited.qsize():
            copies += self.tiers.saves.inherit(*self._inherited.get())
        if copies:
            self._start(copies)

    def serve(self, host: str) -> PeerServer:
        tiers = self.tiers.tiers
        return PeerServer(
            host, tiers[min(tiers)], self._fingerprint, partial(self.mover.read, tiers)
        )

    def inherit(self, bequest: Bequest) -> None:
        """It waits for the worker that leaves."""
        tiers = self.tiers.tiers
        try:
            most = int(tiers[min(tiers)].num_slots * INHERITED_SHARE)
            labels = list_share(bequest, most, self._fingerprint)
        except OSError as error:
            logger.warning("nothing was taken over from %s: %s", bequest.peer.host, error)
            return
        self._inherited.put((bequest.peer, labels))

    def _start(self, copies: list[Copy]) -> None:
        self._runner.copy_states(self._blocks.take_copies())
        self._num_under_way += len(copies)
        for copy in copies:
            self.mover.start(copy)


def copies_are_exact(runner: ModelRunner) -> bool:
    """Random bytes go from the host to the spare block and back, on the mover's own threads."""
    device = DeviceStore(runner.cache)
    mover = Mover(device, host := HostStore(2, device.row_words, False), None)
    sent = torch.empty(1, device.row_words, dtype=torch.int64).random_()
    out, back = (
        [Item(Entry(Label(b"", b"", 0, 1), slots=[slot]), [runner.cache.spare_block])]
        for slot in (0, 1)
    )
    host.write(out, sent)
    for copy in (Copy(Place.HOST, Place.DEVICE, out), Copy(Place.DEVICE, Place.HOST, back)):
        mover.start(copy)
        mover.ended.get()
    mover.close()
    host.read(back, returned := torch.empty_like(sent))
    return torch.equal(sent, returned)
