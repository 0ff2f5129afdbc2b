"""The prefix tree of a round. Any depth-first walk of it computes each shared prefix once."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from volery.protos.wire.block_hash import shared_depth


@dataclass(eq=False, slots=True)
class PrefixNode:
    """Requests that share `depth` blocks. A child is a node, or a request's number."""

    depth: int
    first: int  # its first arrival
    children: list["PrefixNode | int"]  # in the order of their first arrivals
    fixed: bool = False  # bids do not reorder its children


def prefix_tree(prompts: Sequence[Sequence[int]], only: Sequence[int] = ()) -> list[PrefixNode]:
    """Every node, each before its children. The first is the root, whose depth is 0.

    A prompt is the cumulative hashes of its blocks, so one equal hash means an equal prefix.
    """
    nodes = [PrefixNode(0, 0, [])]
    members: list[Sequence[int]] = [only or range(len(prompts))]
    for parent, numbers in zip(nodes, members, strict=True):  # both grow
        depth, children = parent.depth, parent.children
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
                children.append(
                    node := PrefixNode(_common_depth([prompts[i] for i in branch]), branch[0], [])
                )
                nodes.append(node)
                members.append(branch)
    return nodes


def lift(
    nodes: list[PrefixNode], resident: Callable[[PrefixNode], bool], most_blocks: int
) -> dict[int, int]:
    """Dissolve the nodes whose prefixes are resident, from the top down while their blocks fit.

    Their requests need not then stay together. Returns the blocks that each of those must keep.
    """
    root, lifted = nodes[0], set()
    pins: dict[int, int] = {}
    waiting = deque((child, 0) for child in root.children)
    root.children = []
    while waiting:
        child, above = waiting.popleft()
        if isinstance(child, PrefixNode) and child.depth - above <= most_blocks and resident(child):
            most_blocks -= child.depth - above
            lifted.add(child)
            waiting += ((each, child.depth) for each in child.children)
        else:
            root.children.append(child)
            pins |= dict.fromkeys(depth_first(child), above) if above else {}
    root.children.sort(key=lambda child: child if isinstance(child, int) else child.first)
    nodes[:] = [node for node in nodes if node not in lifted]
    return pins


def depth_first(root: PrefixNode | int) -> list[int]:
    order: list[int] = []
    stack: list[PrefixNode | int] = [root]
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
