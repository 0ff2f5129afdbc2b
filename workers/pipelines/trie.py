"""A catalogue's token sequences as a trie in flat arrays, after arXiv 2602.22647.

Nodes are numbered level by level from the root, 0. Node n's children hang from the edges
first_edges[n] up to first_edges[n + 1], and edge e leads to node e + 1:

    items "ab", "abc", "d"     node           0     1 (a)   2 (d)   3 (ab)   4 (abc)
                               first_edges    0     2       3       3        4         4
                               edge_tokens    a d   b               c
                               is_item        no    no      yes     yes      yes
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


class Trie:
    def __init__(self, tokens: Ints, lengths: Ints) -> None:
        """The rows' sequences, end to end. None is empty, and several rows may be equal."""
        base = int(tokens.max()) + 1
        starts = np.cumsum(lengths, dtype=np.int64) - lengths
        self._leaves = np.zeros(len(lengths), np.int64)  # each row's node, level by level
        parents, labels, counts = [], [], [np.array([len(lengths)])]
        rows, num_nodes = np.arange(len(lengths)), 1
        for depth in range(int(lengths.max())):
            rows = rows[lengths[rows] > depth]
            pairs = self._leaves[rows] * base + tokens[starts[rows] + depth]
            edges, edge_of_row, sizes = np.unique(pairs, return_inverse=True, return_counts=True)
            self._leaves[rows] = num_nodes + edge_of_row
            parents.append(edges // base)
            labels.append(edges % base)
            counts.append(sizes)
            num_nodes += len(edges)

        self._parents = np.concatenate([[0], *parents], dtype=np.int32)
        self._rows_below = np.concatenate(counts, dtype=np.int32)
        self._by_leaf = np.argsort(self._leaves, kind="stable")
        self._sorted_leaves = self._leaves[self._by_leaf]
        children = np.bincount(self._parents[1:], minlength=num_nodes)
        self.shortest, self.longest = int(lengths.min()), int(lengths.max())
        self.most_children = int(children.max())
        self.first_edges = np.concatenate([[0], children.cumsum()], dtype=np.int32)
        self.edge_tokens = np.concatenate(labels, dtype=np.int32)
        self.is_item = np.zeros(num_nodes, bool)
        self.is_item[self._leaves] = True

    def rows_at(self, node: int) -> list[int]:
        """The rows that end at a node, in the catalogue's order."""
        first, end = np.searchsorted(self._sorted_leaves, [node, node + 1])
        return self._by_leaf[first:end].tolist()

    def without(self, rows: Iterable[int]) -> tuple[list[int], list[int]]:
        """How a search keeps these rows out without wasting a beam on a dead end.

        Returns the `closed` nodes, the highest below which no other row lies, and the `unlisted`
        ones, at which no other row ends.
        """
        ending = Counter(int(self._leaves[row]) for row in set(rows))
        below: Counter[int] = Counter()
        for node, count in ending.items():
            while node:
                below[node] += count
                node = int(self._parents[node])
        emptied = {node for node, count in below.items() if count == self._rows_below[node]}
        closed = [node for node in emptied if self._parents[node] not in emptied]
        return closed, [x for x in ending.keys() - emptied if ending[x] == len(self.rows_at(x))]
