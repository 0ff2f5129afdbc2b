"""Worlds for windows and for recurrent layers."""

from functools import partial

from volery.workers.kv.snapshots import SnapshotBlocks
from volery.workers.kv.windows import WindowBlocks

from support.world import B, World

TABLES = 2


class Windowed(World):
    def __init__(self, window=5, full=True, **settings):
        self.window, self.full = window, full
        shape = {"window": window, "num_tables": TABLES, "has_full_layers": full}
        super().__init__(manager=partial(WindowBlocks, **shape, step_tokens=16), **settings)

    def _slots(self, sequence, i):
        at = (i // B - sequence.first_window_block) * TABLES
        assert 0 <= at < len(sequence.window_pages)
        own = [(page, i % B) for page in sequence.window_pages[at : at + TABLES]]
        return own + super()._slots(sequence, i) * self.full

    def _check_reads(self, chunk):
        sequence = chunk.sequence
        for i in range(chunk.end):
            slots = super()._slots(sequence, i) * self.full
            if i > chunk.start - self.window:
                slots = self._slots(sequence, i)
            assert all(self.memory[slot] == self._history(sequence, i) for slot in slots)

    def check_accounts(self):
        assert self.scheduler.num_running + self.scheduler.num_waiting == len(self.live)


class Recurrent(World):
    def __init__(self, running=4, snapshot_pages=3, **settings):
        manager = partial(SnapshotBlocks, snapshot_pages=snapshot_pages, num_slots=running)
        super().__init__(manager=manager, running=running, **settings)
        self.states = {}

    def _copy(self, copies):
        for saves, slot, pages in copies:
            places = [(page, i) for page in pages for i in range(B)]
            if saves:
                self.memory |= dict.fromkeys(places, ("state", self.states[slot]))
            else:
                (kind, self.states[slot]), *others = map(self.memory.get, places)
                assert others == [("state", self.states[slot])] * len(others) != [] != kind

    def _check_reads(self, chunk):
        super()._check_reads(chunk)
        sequence = chunk.sequence
        if chunk.start:
            assert self.states[sequence.state_slot] == self._history(sequence, chunk.start - 1)
        self.states[sequence.state_slot] = self._history(sequence, chunk.end - 1)

    check_accounts = Windowed.check_accounts


KINDS = {"windows": Windowed, "windows alone": partial(Windowed, full=False), "states": Recurrent}
