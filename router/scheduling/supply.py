"""Where each worker would get a prompt's KV from: its pool, its tiers, a peer's, or its model."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from volery.protos.api.request import KvPeer
from volery.protos.wire.frames import SOURCES, Place
from volery.router.scheduling.index import PrefixIndex
from volery.router.scheduling.ticket import Demand
from volery.router.scheduling.worker_view import WorkerView

LEAST_FETCHED_TOKENS = 64  # fewer are not worth a connection


class Supply(NamedTuple):
    uncached_tokens: int  # that it computes
    loading: float = 0  # the time of its loads, in tokens that it could compute meanwhile
    fetched_tokens: int = 0
    peer: KvPeer | None = None


class Holdings:
    """One prompt's. It is false if no tier has any of it."""

    def __init__(self, index: PrefixIndex, workers: Sequence[WorkerView], demand: Demand) -> None:
        self._demand = demand
        in_tiers = [
            _by_slot(tier.held(demand.hashes)) if tier.is_used else {} for tier in index.tiers
        ]
        self._depths: list[dict[int, int]] = []
        self._peer: KvPeer | None = None
        if any(in_tiers):
            coming = index.expected.along(demand.hashes)
            self._depths = [_by_slot([*index.held(demand.hashes), *coming]), *in_tiers]
            for depths in in_tiers:  # of equals, the nearer tier and the less busy worker
                holders = (x for x in workers if x.slot in depths)
                best = max(holders, key=lambda x: (depths[x.slot], -x.open_tokens), default=None)
                if best and best.about.peer and depths[best.slot] > self._peer_depth:
                    self._peer = best.about.peer._replace(blocks=depths[best.slot])

    def __bool__(self) -> bool:
        return bool(self._depths)

    @property
    def _peer_depth(self) -> int:
        return self._peer.blocks if self._peer else 0

    def supply(self, worker: WorkerView) -> Supply:
        """Each source adds what the nearer ones lack, if that is quicker than computing it."""
        if not self:
            return Supply(worker.uncached_tokens(self._demand))
        size = self._demand.block_size
        hit, *offers = [size * depths.get(worker.slot, 0) for depths in self._depths]
        offers.append(size * self._peer_depth * (size * self._peer_depth > max(offers)))
        loading, fetched = 0.0, 0
        for source, offer, cost in zip(SOURCES, offers, worker.load.source_costs, strict=False):
            more, is_peer = offer - hit, source is Place.PEER
            if cost < 1 and more >= (LEAST_FETCHED_TOKENS if is_peer else 1):
                hit, loading, fetched = offer, loading + cost * more, more * is_peer
        uncached = max(self._demand.prompt_tokens - hit, 1)
        return Supply(uncached, loading, fetched, self._peer if fetched else None)


def _by_slot(matches: Iterable[tuple[int, Iterable[int]]]) -> dict[int, int]:
    depths: dict[int, int] = {}
    for depth, slots in matches:
        for slot in slots:
            depths[slot] = max(depth, depths.get(slot, 0))
    return depths
