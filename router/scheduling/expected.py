"""The prompts that are on their way to each worker, as one radix tree of block hashes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from volery.protos.wire.block_hash import shared_depth


@dataclass(eq=False, slots=True)
class _Node:
    """The blocks from its parent's depth up to its own."""

    hashes: Sequence[int]  # of any prompt that passes through
    depth: int
    prompts: dict[int, int] = field(default_factory=dict)  # how many pass through, for each slot
    children: dict[int, "_Node"] = field(default_factory=dict)


class ExpectedPrompts:
    """An operation costs a step for each branching on a prompt's path, not for each block."""

    def __init__(self) -> None:
        self._root = _Node((), 0)

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def along(self, hashes: Sequence[int]) -> list[tuple[int, Collection[int]]]:
        """Rising depths, each with the slots that expect that much of the prompt."""
        return [(depth, child.prompts) for _, child, depth in self._walk(hashes)]

    def add(self, slot: int, hashes: Sequence[int]) -> int:
        """Returns how many of the blocks the slot was expecting already."""
        node, shared = self._root, 0
        for parent, node, depth in self._walk(hashes):
            shared = depth if slot in node.prompts else shared
            if depth < node.depth:
                node = _Node(hashes, depth, node.prompts.copy(), {node.hashes[depth]: node})
                parent.children[hashes[parent.depth]] = node
            node.prompts[slot] = node.prompts.get(slot, 0) + 1
        if node.depth < len(hashes):
            node.children[hashes[node.depth]] = _Node(hashes, len(hashes), {slot: 1})
        return shared

    def remove(self, slot: int, hashes: Sequence[int]) -> None:
        """From the leaf up, dropping empty nodes and those that no longer branch."""
        for parent, node, _ in reversed(self._walk(hashes)):
            if count := node.prompts.pop(slot) - 1:
                node.prompts[slot] = count
            if not node.prompts:
                del parent.children[hashes[parent.depth]]
            elif len(node.children) == 1:
                (child,) = node.children.values()
                if child.prompts == node.prompts:
                    parent.children[hashes[parent.depth]] = child

    def _walk(self, hashes: Sequence[int]) -> list[tuple[_Node, _Node, int]]:
        """Each edge that the prompt enters, and the depth to which it follows it."""
        node, length, edges = self._root, len(hashes), []
        while node.depth < length and (child := node.children.get(hashes[node.depth])):
            depth = child.depth
            if depth > length or hashes[depth - 1] != child.hashes[depth - 1]:
                edges.append((node, child, shared_depth(hashes, child.hashes, min(depth, length))))
                break
            edges.append((node, child, depth))
            node = child
        return edges
