"""Decides what goes into the tiers: every full block, as soon as it is computed, and each extra
that is wanted. Waiting for a block's eviction would put its copy in the way of a step."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from volery.protos.api.request import KvPeer
from volery.protos.wire.block_hash import extra_hash, extra_key
from volery.protos.wire.frames import Place
from volery.workers.kv.blocks import BlockManager, Extra, Prefix
from volery.workers.kv.tiers.copies import Copy, Item
from volery.workers.kv.tiers.tier import Label, Tier

_PAUSE_S = 10  # after a tier has failed to take something, as a full disk does
INHERITED_SHARE = 0.5  # of a tier, at most, from one worker that leaves


class Saves:
    def __init__(
        self, blocks: BlockManager, tiers: Mapping[Place, Tier], clock: Callable[[], float]
    ) -> None:
        self._blocks, self._tiers, self._clock = blocks, tiers, clock
        self._paused_until = dict.fromkeys(tiers, -math.inf)

    def take(self) -> list[Copy]:
        """All steps that were scheduled must have been queued."""
        used = self._blocks.take_used()
        copies = []
        for place, tier in self._tiers.items():
            is_paused = self._clock() < self._paused_until[place]
            items = [] if is_paused else list(self._missing(tier, used))
            copies += self._copy(Place.DEVICE, place, items)
        return copies

    def stop(self) -> None:
        """A step broke off, so the pool may name blocks that were never computed."""
        self._paused_until = dict.fromkeys(self._tiers, math.inf)

    def inherit(self, peer: KvPeer, labels: Iterable[Label]) -> list[Copy]:
        """Take these over into the nearest tier."""
        tier = self._tiers[place := min(self._tiers)]
        entries = (tier.expect(label) for label in labels if not tier.touch(label.key))
        return self._copy(Place.PEER, place, [Item(x) for x in entries if x], peer)

    def end(self, copy: Copy) -> None:
        tier = self._tiers[copy.target]
        for item in copy.items:
            tier.settle(item.entry, item.entry.label.key in copy.arrived)
        if copy.target_failed:  # it goes on in the room that it has
            until = max(self._paused_until[copy.target], self._clock() + _PAUSE_S)
            self._paused_until[copy.target] = until
            tier.make_room(tier.num_slots - tier.num_used + copy.size)

    def _copy(
        self, source: Place, target: Place, items: list[Item], peer: KvPeer | None = None
    ) -> list[Copy]:
        tier = self._tiers[target]
        deletions, tier.dropped = tier.dropped if target is Place.DISK else [], []
        return [Copy(source, target, items, peer, deletions)] if items or deletions else []

    def _missing(self, tier: Tier, used: list[Prefix | Extra]) -> Iterator[Item]:
        """Each of these that the tier lacks, after all that it lacks of its prefix."""
        tried: set[Prefix] = set()
        for own in used:
            prefix: Prefix | bytes = own.prefix if isinstance(own, Extra) else own
            lacking: list[Prefix | Extra] = []
            while isinstance(prefix, Prefix) and prefix not in tried and not tier.touch(prefix.key):
                lacking.append(prefix)
                tried.add(prefix)
                prefix = prefix.parent
            if isinstance(own, Extra) and not tier.touch(extra_key(own.prefix.key)):
                lacking.insert(0, own)
            for each in reversed(lacking):
                pages = self._blocks.pages_of(each)
                if pages is None or not (entry := tier.expect(_label(each, len(pages)))):
                    break
                is_intact = partial(self._is_intact, pages, self._blocks.times_taken(pages))
                yield Item(entry, pages, is_intact)

    def _is_intact(self, pages: list[int], times_taken: int) -> bool:
        return self._blocks.times_taken(pages) == times_taken


def _label(own: Prefix | Extra, size: int) -> Label:
    if isinstance(own, Extra):
        return Label(extra_key(own.prefix.key), own.prefix.key, extra_hash(own.prefix.hash), size)
    return Label(own.key, own.parent.key if isinstance(own.parent, Prefix) else b"", own.hash, size)
