"""Movers for a World. They copy a page at a time, at random moments between its steps."""

import random

from volery.protos.wire.frames import Place
from volery.workers.kv.tiers.planner import Tiers
from volery.workers.kv.tiers.tier import Tier


class Movers:
    def __init__(self, world, host=0, disk=0, peer=None, pace=1.0, faults=0.0, seed=0):
        """`peer` is its contents by key, which the saves add to. `pace` is the chance that a copy
        goes on, and `faults` that a disk or the peer fails, for each page."""
        sizes = {Place.HOST: host, Place.DISK: disk}
        tiers = {place: Tier(place, size) for place, size in sizes.items() if size}
        self.tiers = Tiers(world.blocks, tiers, b"model", lambda: world.now)
        self.under_way, self.pace, self.faults = {}, pace, faults
        self.host, self.disk, self.peer = {}, {}, {} if peer is None else peer
        self._world, self._draws = world, random.Random(seed)

    def start_loads(self, step):
        if copies := self.tiers.take_loads():
            self._world._copy(step.copies)
            self._start(copies)
            step = step._replace(copies=())
        self._work()
        return step

    def start_saves(self):
        self._start(self.tiers.saves.take())
        self._work()

    def _start(self, copies):
        if copies:
            self._world._copy(self._world.blocks.take_copies())
        self.under_way |= {copy: self._run(copy) for copy in copies}

    def _work(self):
        busy = set()  # lanes
        for copy, pages in list(self.under_way.items()):
            lane = copy.target is Place.DEVICE and copy.source, copy.target
            while lane not in busy and self._draws.random() < self.pace:
                if not next(pages, False):
                    del self.under_way[copy]
                    self.tiers.end(copy)
                    break
            else:
                busy.add(lane)

    def _run(self, copy):
        for label in copy.deletions:
            self.disk.pop(label.key, None)
        for item in copy.items:
            label, contents = item.entry.label, []
            if not copy.is_wanted:
                return
            fails = self._draws.random() < self.faults
            if copy.source is Place.PEER and (fails or label.key not in self.peer):
                return
            if copy.source is Place.DISK and (fails or label.key not in self.disk):
                copy.damaged.append(item.entry)
                continue
            if copy.target is Place.DISK and fails:
                copy.target_failed = True
                return
            whole = {Place.DISK: self.disk, Place.PEER: self.peer}.get(copy.source, {}).get(
                label.key
            )
            for i in range(label.size):
                contents.append(whole[i] if whole else self._read(copy.source, item, i))
                yield True
            if item.is_intact():
                yield from self._write(copy.target, item, contents)
                copy.arrived.add(label.key)

    def _places(self, page):
        return [(page, i) for i in range(self._world.blocks.block_size)]

    def _read(self, source, item, i):
        if source is Place.HOST:
            return self.host[item.entry.slots[i]]
        return list(map(self._world.memory.get, self._places(item.pages[i])))

    def _write(self, target, item, contents):
        if target is not Place.DEVICE:
            self.peer[item.entry.label.key] = contents
        if target is Place.DISK:
            self.disk[item.entry.label.key] = contents
        for i, page in enumerate(contents):
            if target is Place.HOST:
                self.host[item.entry.slots[i]] = page
            elif target is Place.DEVICE:
                self._world.memory.update(zip(self._places(item.pages[i]), page, strict=True))
            yield True
