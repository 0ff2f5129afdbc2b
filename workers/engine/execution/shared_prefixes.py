"""Finds the groups of decoding sequences whose attention can read one prefix for all of them."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from volery.workers.engine.scheduling.output import Chunk

_MOST_LEVELS = 4  # of prefixes within prefixes that are looked into

# A sequence's place in the batch, and its KV blocks.
Member = tuple[int, "array[int]"]


class Group(NamedTuple):
    blocks: int  # how many leading blocks its members have in common
    members: list[int]

    @property
    def reads_saved(self) -> int:
        return self.blocks * (len(self.members) - 1)


@dataclass(slots=True)
class _Branch:
    """The decoding sequences that have the least prefix in common, and the groups among them."""

    members: set[int] = field(default_factory=set)  # each by its chunks' `admission`
    groups: list[tuple["array[int]", dict[int, None]]] = field(default_factory=list)
    changes: int = 0  # since the groups were worked out


class GroupFinder:
    """Keeps the groups from step to step, at a constant cost for each sequence that comes or goes.

    A newcomer joins a group whose prefix it has. Its branch is worked out anew once a quarter of it
    has changed, so between those times the groups are right but may not be the best.
    """

    def __init__(self, block_size: int, least_blocks: int) -> None:
        self._block_size, self._least_blocks = block_size, least_blocks
        self._chunks: Sequence[Chunk] = ()
        self._places: dict[int, int] = {}  # by admission
        self._branches: dict[int, _Branch] = defaultdict(_Branch)  # by the least prefix's end
        self._keys: dict[int, int] = {}
        self._columns = [array("i"), array("i", [0]), array("i")]

    def columns(self, chunks: Sequence[Chunk]) -> list["array[int]"]:
        """The groups' members, each group's start among them, and each chunk's shared tokens."""
        least = self._least_blocks * self._block_size
        places = {x.admission: i for i, x in enumerate(chunks) if least <= x.start == x.end - 1}
        if places == self._places and len(chunks) == len(self._chunks):
            return self._columns
        before, self._places, self._chunks = self._places, places, chunks
        changed = {self._leave(member) for member in before.keys() - places.keys()}
        changed |= {self._join(member) for member in places.keys() - before.keys()}
        for key in changed:
            if not (branch := self._branches[key]).members:
                del self._branches[key]
            elif 4 * branch.changes >= len(branch.members):
                self._regroup(branch)

        members: list[int] = []
        starts, lens = [0], [0] * len(chunks)
        for branch in self._branches.values():
            for prefix, group in branch.groups:
                if len(group) > 1:
                    members += map(places.__getitem__, group)
                    shared = len(prefix) * self._block_size
                    for place in members[starts[-1] :]:
                        lens[place] = shared
                    starts.append(len(members))
        self._columns = [array("i", column) for column in (members, starts, lens)]
        return self._columns

    def _join(self, member: int) -> int:
        table = self._shareable(member)
        self._keys[member] = key = table[self._least_blocks - 1]
        branch = self._branches[key]
        branch.members.add(member)
        branch.changes += 1
        for prefix, group in branch.groups:
            if table[: len(prefix)] == prefix:
                group[member] = None
                break
        return key

    def _leave(self, member: int) -> int:
        branch = self._branches[key := self._keys.pop(member)]
        branch.members.remove(member)
        branch.changes += 1
        for _, group in branch.groups:
            group.pop(member, None)
        return key

    def _regroup(self, branch: _Branch) -> None:
        admissions = sorted(branch.members, key=self._places.__getitem__)
        tables = list(map(self._shareable, admissions))
        branch.changes = 0
        branch.groups = [
            (tables[members[0]][:blocks], {admissions[i]: None for i in members})
            for blocks, members in find_groups(list(enumerate(tables)), self._least_blocks)
        ]

    def _shareable(self, member: int) -> "array[int]":
        """The blocks before its new token's."""
        chunk = self._chunks[self._places[member]]
        return chunk.sequence.block_ids[: chunk.start // self._block_size]


def find_groups(
    members: list[Member], least_blocks: int, levels: int = _MOST_LEVELS
) -> list[Group]:
    """A sequence joins one group at most. Where prefixes nest, the level that saves most wins."""
    branches: dict[int, list[Member]] = defaultdict(list)
    for member in members:
        if len(member[1]) >= least_blocks:
            branches[member[1][least_blocks - 1]].append(member)
    groups = []
    for branch in branches.values():
        if len(branch) < 2:
            continue
        tables = [table for _, table in branch]
        whole = Group(_common_length(min(tables), max(tables)), [place for place, _ in branch])
        deeper = max(whole.blocks, least_blocks) + 1
        parts = find_groups(branch, deeper, levels - 1) if levels > 1 else []
        if whole.blocks >= least_blocks and whole.reads_saved >= sum(x.reads_saved for x in parts):
            parts = [whole]
        groups += parts
    return groups


def _common_length(a: "array[int]", b: "array[int]") -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])
