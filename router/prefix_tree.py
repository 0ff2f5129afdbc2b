"""The prefix tree of a round. Any depth-first walk of it computes each shared prefix once."""

from collections.abc import Sequence
from typing import NamedTuple

from volery.protos.block_hash import shared_depth


class Node(NamedTuple):
    """Requests that share `depth` blocks. A child is a node, or a request's number."""

    depth: int
    children: list["Node | int"]  # in the order of their first arrivals


def prefix_tree(prompts: Sequence[Sequence[int]]) -> list[Node]:
    """Every node, each before its children. The first is the root, whose depth is 0.

    A prompt is the cumulative hashes of its blocks, so one equal hash means an equal prefix.
    """
    nodes = [Node(0, [])]
    members: list[Sequence[int]] = [range(len(prompts))]
    for (depth, children), numbers in zip(nodes, members, strict=True):  # both grow
        branches: dict[int, list[int]] = {}
        for number in numbers:
            hashes = prompts[number]
            key = hashes[depth] if depth < len(hashes) else ~number  # no hash is negative
            if key in branches:
                branches[key].append(number)
            else:
                branches[key] = [number]
        for branch in branches.values():
            if len(branch) == 1:
                children.append(branch[0])
            else:
                children.append(node := Node(_common_depth([prompts[i] for i in branch]), []))
                nodes.append(node)
                members.append(branch)
    return nodes


def depth_first(root: Node) -> list[int]:
    order: list[int] = []
    stack: list[Node | int] = [root]
    while stack:
        if isinstance(top := stack.pop(), int):
            order.append(top)
        else:
            stack += reversed(top.children)
    return order


def _common_depth(prompts: list[Sequence[int]]) -> int:
    first, depth = prompts[0], min(map(len, prompts))
    for other in prompts:
        if other[depth - 1] != first[depth - 1]:
            depth = shared_depth(first, other, depth)
    return depth
