"""A copy between two places, as the planner orders it and a mover carries it out.

No copy holds its source, so none keeps a page from a step. An item counts only if its source was
still there after it had been read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from volery.protos.api.request import KvPeer
from volery.protos.wire.frames import Place
from volery.workers.kv.tiers.tier import Entry, Label


class Item(NamedTuple):
    entry: Entry  # in the tier that it goes to, or else in the one that it comes from
    pages: Sequence[int] = ()  # of the device
    is_intact: Callable[[], bool] = lambda: True


@dataclass(eq=False, slots=True)
class Copy:
    source: Place
    target: Place
    items: list[Item]
    peer: KvPeer | None = None
    deletions: Sequence[Label] = ()  # from the target, which come first
    is_wanted: bool = True  # else the mover may stop

    # The mover sets these.
    arrived: set[bytes] = field(default_factory=set)  # keys
    damaged: list[Entry] = field(default_factory=list)  # at the source
    target_failed: bool = False
    seconds: float = 0

    @property
    def size(self) -> int:
        return sum(item.entry.label.size for item in self.items)
