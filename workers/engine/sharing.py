"""Finds the groups of decoding sequences whose attention can read one prefix for all of them."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

_MOST_LEVELS = 4  # of prefixes within prefixes that are looked into

# A sequence's place in the batch, and its KV blocks.
Member = tuple[int, "array[int]"]


class Group(NamedTuple):
    blocks: int  # how many leading blocks its members have in common
    members: list[int]

    @property
    def reads_saved(self) -> int:
        return self.blocks * (len(self.members) - 1)


class GroupFinder:
    """`find_groups` for step after step. A branch is worked out anew only if its members change."""

    def __init__(self, least_blocks: int) -> None:
        self._least_blocks = least_blocks
        # By the identities of a branch's tables, which the value keeps from being reused.
        self._known: dict[tuple[int, ...], tuple[object, list[Group]]] = {}

    def find(self, members: list[tuple[int, "array[int]", int]]) -> list[Group]:
        """Each member also has the number of its leading blocks that may be shared."""
        least, branches = self._least_blocks, defaultdict(list)
        for member in members:
            if member[2] >= least:
                branches[member[1][least - 1]].append(member)
        before, self._known, groups = self._known, {}, []
        for branch in branches.values():
            if len(branch) > 1:
                key = tuple([id(table) for _, table, _ in branch])
                _, found = self._known[key] = before.get(key) or (
                    branch,
                    find_groups([(i, x[:n]) for i, (_, x, n) in enumerate(branch)], least),
                )
                groups += [Group(n, [branch[i][0] for i in places]) for n, places in found]
        return groups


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
