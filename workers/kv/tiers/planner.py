"""Decides when a waiting sequence loads its prefix, from where, and when it has waited enough.

A load fills pages that are set aside for it, beside the steps. What arrives enters the prefix
cache, where the sequence then finds it as it would any hit. A failed load is only a shorter hit.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from volery.protos.wire.block_hash import block_key, extra_hash, extra_key, resumable_depth
from volery.protos.wire.frames import SOURCES, CacheChanges, Place
from volery.workers.kv.blocks import BlockManager, Landing
from volery.workers.kv.sequence import Sequence
from volery.workers.kv.tiers.copies import Copy, Item
from volery.workers.kv.tiers.rates import LoadRates
from volery.workers.kv.tiers.saves import Saves
from volery.workers.kv.tiers.tier import Entry, Label, State, Tier

_LEAST_PATIENCE_S = 5  # a load is given up after this and the time that computing would take


class _Part(NamedTuple):
    """A block that the device lacks, or its extra."""

    block: int
    is_extra: bool
    source: Place
    entry: Entry


@dataclass(eq=False, slots=True)
class PrefixLoad:
    sequence: Sequence
    depth: int  # in blocks, of the hit that it gives
    parts: list[_Part]
    hit: int = 0  # in blocks, without it
    gain_s: float = 0  # over computing
    deadline: float = 0
    landing: Landing | None = None
    copies: list[Copy] = field(default_factory=list)  # that are under way
    arrived: set[bytes] = field(default_factory=set)


class Tiers:
    def __init__(
        self,
        blocks: BlockManager,
        tiers: Mapping[Place, Tier],
        fingerprint: bytes,
        clock: Callable[[], float],
    ) -> None:
        """The `fingerprint` is of all but the tokens that decides what a page holds."""
        blocks.keep_keys(fingerprint)
        self.tiers, self.saves = tiers, Saves(blocks, tiers, clock)
        self.num_loaded: Counter[Place] = Counter()  # tokens, by source
        self._blocks, self._clock, self._rates = blocks, clock, LoadRates(clock)
        self._loads: dict[Copy, PrefixLoad] = {}
        self._unstarted: list[Copy] = []
        self._coming: dict[int, PrefixLoad] = {}  # by the name of each one's first block

    def likely_depth(self, sequence: Sequence) -> int:
        """The blocks that it need not compute, going by names alone."""
        logs = [tier.changes for tier in self.tiers.values()]
        return max(self._blocks.likely_depth(sequence, logs), self._peer_depth(sequence))

    def bringing(self, sequence: Sequence) -> PrefixLoad | None:
        """A load for another sequence, which brings what this one lacks."""
        if not self._coming:
            return None
        lacking = sequence.block_hashes[self._blocks.likely_depth(sequence, raw=True) :][:1]
        return next(map(self._coming.get, lacking), None)

    def plan(self, sequence: Sequence, tokens_per_s: float) -> PrefixLoad | None:
        """The load that gains most over computing, if any does. A rate of 0 is unknown."""
        if self.likely_depth(sequence) <= self._blocks.likely_depth(sequence):
            return None
        chain = self._blocks.cached_chain(sequence)
        keys = self._keys(sequence, [prefix.key for prefix in chain])
        hit = resumable_depth(len(chain), self._blocks.resume_blocks, partial(self._has, sequence))
        block_s = self._blocks.block_size / tokens_per_s if tokens_per_s else _LEAST_PATIENCE_S
        best = None
        for farthest in [*sorted(self.tiers), *[Place.PEER] * bool(self._peer_depth(sequence))]:
            load = self._plan_within(sequence, keys, len(chain), farthest)
            sizes = Counter[Place]()
            for part in load.parts:
                sizes[part.source] += part.entry.label.size
            load.hit = hit
            load.gain_s = (load.depth - hit) * block_s - self._rates.seconds(sizes)
            if load.parts and load.gain_s > (best.gain_s if best else 0):
                compute_s = (load.depth - hit) * block_s * bool(tokens_per_s)
                best, load.deadline = load, self._clock() + _LEAST_PATIENCE_S + compute_s
        return best

    def begin(self, load: PrefixLoad) -> bool:
        """False if the pool has no room for the whole sequence."""
        sequence, extras = load.sequence, [x.block for x in load.parts if x.is_extra]
        if not (landing := self._blocks.begin_load(sequence, load.depth, extras)):
            return False
        load.landing, copies = landing, dict[Place, Copy]()
        for block, is_extra, source, entry in load.parts:
            pages = landing.extras[block] if is_extra else [landing.block_ids[block]]
            copy = copies.setdefault(source, Copy(source, Place.DEVICE, [], sequence.peer))
            copy.items.append(Item(entry, pages[: entry.label.size], partial(_is_ready, entry)))
            if tier := self.tiers.get(source):
                tier.touch(entry.label.key)
        for copy in copies.values():
            self._rates.begin(copy.source, copy.size)
            self._loads[copy] = load
        load.copies = list(copies.values())
        self._unstarted += load.copies
        self._coming[load.parts[0].entry.label.name] = load
        return True

    def is_over(self, load: PrefixLoad) -> bool:
        return not load.copies or self._clock() > load.deadline

    def finish(self, load: PrefixLoad) -> None:
        """Nobody waits for it any longer. Its pages stay set aside until its copies have ended."""
        if self._coming.get(name := load.parts[0].entry.label.name) is load:
            del self._coming[name]
        for copy in load.copies:
            copy.is_wanted = False
        if not load.copies:
            self._land(load)

    def take_loads(self) -> list[Copy]:
        """They may start once the state copies that are due have been queued."""
        copies, self._unstarted = self._unstarted, []
        return copies

    def end(self, copy: Copy) -> None:
        if not (load := self._loads.pop(copy, None)):
            self.saves.end(copy)
            return
        moved = sum(x.entry.label.size for x in copy.items if x.entry.label.key in copy.arrived)
        self._rates.end(copy.source, copy.size, moved, copy.seconds)
        for entry in copy.damaged:
            if entry.state is State.READY:
                self.tiers[copy.source].drop(entry)
        load.arrived |= copy.arrived
        load.copies.remove(copy)
        if not (load.copies or copy.is_wanted):
            self._land(load)

    def take_changes(self) -> Iterable[CacheChanges]:
        return filter(None, [tier.changes.take() for tier in self.tiers.values()])

    def source_costs(self, tokens_per_s: float) -> tuple[float, ...]:
        pages_per_s = tokens_per_s / self._blocks.block_size * max(self._blocks.block_pages, 1)
        return self._rates.costs(pages_per_s and 1 / pages_per_s)

    @property
    def loaded_tokens(self) -> tuple[int, ...]:
        return tuple(self.num_loaded[source] for source in SOURCES)

    def _land(self, load: PrefixLoad) -> None:
        assert load.landing
        depth, extras = load.depth, []
        for block, is_extra, source, entry in load.parts:
            if entry.label.key not in load.arrived:
                depth = depth if is_extra else min(depth, block)
            elif is_extra:
                extras.append(block)
            elif block < depth:
                self.num_loaded[source] += self._blocks.block_size
        if extras and len(extras) == len(load.landing.extras):  # the device's blocks count now
            revived = max(min(load.landing.num_hits, depth) - load.hit, 0)
            self.num_loaded[load.parts[-1].source] += revived * self._blocks.block_size
        self._blocks.end_load(load.sequence, load.landing, depth, extras)

    def _peer_depth(self, sequence: Sequence) -> int:
        most = sequence.num_skippable // self._blocks.block_size
        return min(sequence.peer.blocks, most) if sequence.peer else 0

    def _keys(self, sequence: Sequence, keys: list[bytes]) -> list[bytes]:
        """Those of the device's blocks, and then of as many more as a tier or the peer has."""
        size, at_peer = self._blocks.block_size, self._peer_depth(sequence)
        key = keys[-1] if keys else self._blocks.root_key(sequence)
        for i in range(len(keys), sequence.num_skippable // size):
            key = block_key(key, sequence.token_ids[i * size : (i + 1) * size])
            if i >= at_peer and not any(tier.ready(key) for tier in self.tiers.values()):
                break
            keys.append(key)
        return keys

    def _plan_within(
        self, sequence: Sequence, keys: list[bytes], on_device: int, farthest: Place
    ) -> PrefixLoad:
        blocks, tiers = self._blocks, [x for x in sorted(self.tiers.items()) if x[0] <= farthest]
        at_peer = self._peer_depth(sequence) * (farthest is Place.PEER)

        def find(i: int, is_extra: bool) -> _Part | None:
            key, name = keys[i], sequence.block_hashes[i]
            if is_extra:
                key, name = extra_key(key), extra_hash(name)
            for place, tier in tiers:
                if entry := tier.ready(key):
                    return _Part(i, is_extra, place, entry)
            if i >= at_peer or (is_extra and i < at_peer - blocks.resume_blocks):
                return None
            label = Label(key, b"", name, blocks.extra_pages if is_extra else blocks.block_pages)
            return _Part(i, is_extra, Place.PEER, Entry(label, state=State.READY))

        def has_extra(i: int) -> bool:
            return (i < on_device and self._has(sequence, i)) or bool(find(i, True))

        parts: list[_Part] = []
        while on_device + len(parts) < len(keys) and (part := find(on_device + len(parts), False)):
            parts.append(part)
        depth = resumable_depth(on_device + len(parts), blocks.resume_blocks, has_extra)
        del parts[max(depth - on_device, 0) :]
        for i in range(max(depth - blocks.resume_blocks, 0), depth):
            if not (i < on_device and self._has(sequence, i)) and (part := find(i, True)):
                parts.append(part)
        return PrefixLoad(sequence, depth, parts)

    def _has(self, sequence: Sequence, i: int) -> bool:
        """Whether the device has the extra of its i-th block."""
        return extra_hash(sequence.block_hashes[i]) in self._blocks.changes.held


def _is_ready(entry: Entry) -> bool:
    return entry.state is State.READY
