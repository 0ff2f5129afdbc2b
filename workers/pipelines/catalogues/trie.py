"""A catalogue's token sequences as a trie in flat arrays, after arXiv 2602.22647.

Nodes are numbered level by level from the root, 0. Node n's children hang from the edges
first_edges[n] up to first_edges[n + 1], and edge e leads to node e + 1. With the rows in the
dictionary order of their sequences, those at or below a node are a range, whose first rows are
those that end there. So a running count of the rows that pass a filter tells, in two look-ups,
whether any is left below a node.

    items "ab", "abc", "d"     node           0     1 (a)   2 (d)   3 (ab)   4 (abc)
                               first_edges    0     2       3       3        4
                               edge_tokens    a d   b               c
                               starts, ends   0, 3  0, 2    2, 3    0, 2     1, 2

The arrays end with a spare node that no edge leads to, so that none is ever empty.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int32]


class Sequences(NamedTuple):
    """The rows' sequences. None is empty, and several may be equal."""

    tokens: Ints  # end to end
    lengths: Ints
    order: Ints  # the rows, sorted by sequence and then by number

    @classmethod
    def of(cls, tokens: Ints, lengths: Ints) -> "Sequences":
        keys = list(map(_Keys(tokens, lengths), range(len(lengths))))
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return cls(tokens, lengths, np.array(order, np.int32))

    def changed(self, keep: NDArray[np.bool_], added: "Sequences | None") -> "Sequences":
        """It sorts nothing again."""
        tokens, lengths = self.tokens[keep.repeat(self.lengths)], self.lengths[keep]
        order = (keep.cumsum(dtype=np.int32) - 1)[self.order[keep[self.order]]]
        if not added:
            return Sequences(tokens, lengths, order)
        old, new = _Keys(tokens, lengths), _Keys(added.tokens, added.lengths)
        places = [bisect_right(order.data, new(row), key=old) for row in added.order.tolist()]
        return Sequences(
            np.concatenate([tokens, added.tokens]),
            np.concatenate([lengths, added.lengths]),
            np.insert(order, places, added.order + len(lengths)),
        )


class _Keys:
    """Gives each row's sequence as bytes that sort as it does."""

    def __init__(self, tokens: Ints, lengths: Ints) -> None:
        self._bytes = tokens.astype(">i4").tobytes()
        self._starts = (4 * np.concatenate([[0], lengths.cumsum(dtype=np.int64)])).data

    def __call__(self, row: int) -> bytes:
        return self._bytes[self._starts[row] : self._starts[row + 1]]


class Trie:
    def __init__(self, sequences: Sequences, device: torch.device) -> None:
        tokens, lengths, order = self.sequences = sequences
        self.longest = int(lengths.max(initial=1))
        self.shortest = int(lengths.min(initial=self.longest))
        # Of the rows that reach the present depth, in their order:
        places = np.arange(len(order), dtype=np.int32)
        cursors, left = (lengths.cumsum(dtype=np.int64) - lengths)[order], lengths[order]
        nodes, num_nodes = np.zeros(len(order), np.int32), 1
        parents, labels, starts, ends = [], [], [np.zeros(1, np.int32)], [np.array([len(order)])]
        while len(places):
            token, branches = tokens[cursors], np.ones(len(places), bool)
            branches[1:] = (nodes[1:] != nodes[:-1]) | (token[1:] != token[:-1])
            firsts = np.flatnonzero(branches)
            parents.append(nodes[firsts])
            labels.append(token[firsts])
            starts.append(places[firsts])
            ends.append(places[np.append(firsts[1:], len(places)) - 1] + 1)
            nodes = branches.cumsum(dtype=np.int32) + (num_nodes - 1)
            num_nodes += len(firsts)
            if not (goes_on := left > len(parents)).all():
                places, cursors, left, nodes = (x[goes_on] for x in (places, cursors, left, nodes))
            cursors += 1

        spare = np.zeros(1, np.int32)
        children = np.bincount(np.concatenate([*parents, spare[:0]]), minlength=num_nodes + 1)
        self.most_children = int(children.max())
        self.first_edges = np.concatenate([spare, children.cumsum()], dtype=np.int32)
        self.edge_tokens, self.starts, self.ends = (
            np.concatenate([*x, spare], dtype=np.int32) for x in (labels, starts, ends)
        )
        names = "first_edges", "edge_tokens", "starts", "ends"
        self.tensors = {x: torch.from_numpy(getattr(self, x)).to(device) for x in names}

    def changed(self, keep: NDArray[np.bool_], added: "Trie | None") -> "Trie":
        sequences = self.sequences.changed(keep, added.sequences if added else None)
        return Trie(sequences, self.tensors["starts"].device)

    def rows_at(self, node: int) -> list[int]:
        """The rows that end at a node, in the catalogue's order."""
        first, end = self.first_edges[node : node + 2]
        own_end = self.starts[first + 1] if first < end else self.ends[node]
        return self.sequences.order[self.starts[node] : own_end].tolist()

    def running_count(self, allowed: NDArray[np.bool_] | None) -> Ints:
        """For each place in the order, and for its end: how many allowed rows lie before it."""
        if allowed is None:
            return np.arange(len(self.sequences.order) + 1, dtype=np.int32)
        counts = np.zeros(len(allowed) + 1, np.int32)
        np.cumsum(allowed.take(self.sequences.order), dtype=np.int32, out=counts[1:])
        return counts
