"""The chunked hash tree. A request is a vector of keys: the cumulative hash of each of its chunks.

    working set    the keys of the running requests. A key also stays in it for as long as any
                   request waits with it, so that a group is not dropped half served.
    missing count  a request's keys outside the working set. The best candidate has the fewest,
                   and of those it came first.
    tip            the depth that all running requests share.

The paper keeps a missing count for each request, and touches every waiter of a key that enters the
working set. Here equal runs of keys are one node, which holds a heap of the waiters below it by
length. Since a missing count is a length less a matched depth, the best candidate is the top of
some node in the working set, and one more lazy heap holds those tops. An operation costs a few heap
steps for each branching on its request's path, however many requests share that path.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from volery.protos.wire.block_hash import shared_depth

R = TypeVar("R", bound=Hashable)

# A waiter's entry in the heaps is one integer, its length above its arrival, since a large heap's
# cost is in the cache misses of its comparisons.
_ARRIVAL_BITS = 44


@dataclass(eq=False, slots=True)
class _Node(Generic[R]):
    """The keys from its parent's depth up to its own. The counts include all below it."""

    parent: "_Node[R] | None"
    keys: Sequence[int]  # those of any request that passes through
    depth: int
    warm: bool = False  # in the working set
    running: int = 0
    waiting: int = 0
    heap: list[int] = field(default_factory=list)  # its top is never stale
    children: dict[int, "_Node[R]"] = field(default_factory=dict)


class Effect(NamedTuple):
    """What adding a waiting request would do. Depths are in chunks."""

    missing: int
    kept: int  # the new tip
    lost: int  # the paper's d
    waiting: int  # the paper's w: how many wait with the new tip's prefix
    group_size: int  # the requests that have the first half of its keys, itself included
    group_depth: int  # what they all share


class ChunkedHashTree(Generic[R]):
    def __init__(self) -> None:
        self._root: _Node[R] = _Node(None, (), 0, warm=True)
        self._waiting: dict[R, tuple[_Node[R], int]] = {}
        self._entries: dict[int, R] = {}  # those that are not stale
        self.running: dict[R, _Node[R]] = {}
        self._frontier: set[_Node[R]] = set()  # warm, with waiters
        self._tops: list[tuple[int, int, _Node[R]]] = []  # see _top; some are stale
        self._arrivals = itertools.count()

    @property
    def tip(self) -> int:
        return self._tip_above(next(iter(self.running.values()))).depth if self.running else 0

    def insert(self, request: R, keys: Sequence[int]) -> None:
        """A request begins to wait."""
        leaf, entry = self._grow(keys), len(keys) << _ARRIVAL_BITS | next(self._arrivals)
        self._waiting[request], self._entries[entry] = (leaf, entry), request
        for node in _upwards(leaf):
            node.waiting += 1
            heapq.heappush(node.heap, entry)
            if node.heap[0] is entry:
                self._offer(node)

    def find_best(self) -> R:
        """Some request must be waiting."""
        while True:
            _, entry, node = self._tops[0]
            if node.heap and node.heap[0] == entry:
                return self._entries[entry]
            heapq.heappop(self._tops)

    def add(self, request: R) -> None:
        """A waiting request begins to run."""
        self.running[request] = leaf = self._waiting[request][0]
        for node in _upwards(leaf):
            node.running += 1
            if not node.warm:
                node.warm = True
                self._offer(node)
        self._stop_waiting(request)

    def remove(self, request: R) -> None:
        """The paper's finish. It also takes a request that is waiting, or unknown."""
        if request in self._waiting:
            leaf = self._stop_waiting(request)
        elif request in self.running:
            for node in _upwards(leaf := self.running.pop(request)):
                node.running -= 1
        else:
            return
        while leaf.parent and not leaf.running and not leaf.waiting:
            del leaf.parent.children[leaf.keys[leaf.parent.depth]]
            leaf = leaf.parent

    def put_back(self, request: R) -> None:
        """A running request waits again, as the latest arrival."""
        leaf = self.running.pop(request)
        for node in _upwards(leaf):
            node.running -= 1
        self.insert(request, leaf.keys[: leaf.depth])

    def effect(self, request: R) -> Effect:
        leaf = self._waiting[request][0]
        matched = next(node.depth for node in _upwards(leaf) if node.warm)
        tip, group = self._tip_above(leaf), _group_node(leaf)
        lost, size = max(self.tip - tip.depth, 0), self.group_size(request)
        return Effect(leaf.depth - matched, tip.depth, lost, tip.waiting, size, group.depth)

    def group_size(self, request: R) -> int:
        group = _group_node(self._waiting[request][0])
        return group.waiting + group.running if group.depth else 1

    def group(self, request: R) -> list[R]:
        """The waiting part of a request's group: itself, then by falling likeness to it."""
        leaf = self._waiting[request][0]
        top, found = _group_node(leaf), {request: None}

        def likeness(other: R) -> tuple[Sequence[int], int]:
            end, entry = self._waiting[other]
            return end.keys[: end.depth], entry

        for node in _upwards(leaf) if top.depth else ():
            below = [self._entries[entry] for entry in node.heap if entry in self._entries]
            found |= dict.fromkeys(sorted((x for x in below if x not in found), key=likeness))
            if node is top:
                break
        return list(found)

    def _tip_above(self, leaf: _Node[R]) -> _Node[R]:
        return next(node for node in _upwards(leaf) if node.running == len(self.running))

    def _grow(self, keys: Sequence[int]) -> _Node[R]:
        """The node at which these keys end. Equal keys at one depth mean equal keys before it."""
        node = self._root
        while node.depth < len(keys):
            if (child := node.children.get(keys[node.depth])) is None:
                node.children[keys[node.depth]] = leaf = _Node(node, keys, len(keys))
                return leaf
            shared = shared_depth(keys, child.keys, min(child.depth, len(keys)))
            node = child if shared == child.depth else self._split(node, child, shared)
        return node

    def _split(self, parent: _Node[R], child: _Node[R], depth: int) -> _Node[R]:
        counts = child.warm, child.running, child.waiting
        upper = _Node(parent, child.keys, depth, *counts, child.heap.copy())
        parent.children[child.keys[parent.depth]] = child.parent = upper
        upper.children[child.keys[depth]] = child
        self._offer(upper)
        return upper

    def _stop_waiting(self, request: R) -> _Node[R]:
        leaf, entry = self._waiting.pop(request)
        entries = self._entries
        del entries[entry]
        for node in _upwards(leaf):
            node.waiting -= 1
            was_top = node.heap[0] is entry
            if len(node.heap) > 2 * node.waiting:
                node.heap = list(filter(entries.__contains__, node.heap))
                heapq.heapify(node.heap)
            while node.heap and node.heap[0] not in entries:
                heapq.heappop(node.heap)
            if not node.waiting:
                self._frontier.discard(node)
            elif was_top:
                self._offer(node)
        return leaf

    def _offer(self, node: _Node[R]) -> None:
        """Call it when a node's top may have become a candidate."""
        if node.warm and node.heap:
            self._frontier.add(node)
            heapq.heappush(self._tops, _top(node))
            if len(self._tops) > 2 * len(self._frontier) + 16:
                self._tops = sorted(map(_top, self._frontier))


def _top(node: _Node[R]) -> tuple[int, int, _Node[R]]:
    """The missing count and arrival of its first waiter, that waiter's entry, and the node."""
    return node.heap[0] - (node.depth << _ARRIVAL_BITS), node.heap[0], node


def _upwards(node: _Node[R] | None) -> Iterator[_Node[R]]:
    while node:
        yield node
        node = node.parent


def _group_node(leaf: _Node[R]) -> _Node[R]:
    """The highest node with at least half of the leaf's keys."""
    node = leaf
    while node.parent and 2 * node.parent.depth >= leaf.depth:
        node = node.parent
    return node
