"""Puts one round in order, and sets what each member pays and pins.

Bids choose among the depth-first orders of the round's prefix tree. The tree's shape depends on the
worker's cache and never on bids, so the payments stay truthful:

- A prefix that is resident is *lifted*: its requests need not stay together. The worker pins it.
- If the round overflows the pool, and the prefixes that the last round leaves there are too large
  to pin, their requests go *first*, before anything can evict them.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from volery.router.options import RouterOptions
from volery.router.scheduling.auction import hold_auction
from volery.router.scheduling.prefix_tree import PrefixNode, depth_first, lift, prefix_tree
from volery.router.scheduling.ticket import Ticket
from volery.router.scheduling.worker_view import WorkerView

_CROWDED = 0.25  # of the usual share may be pinned in an overflowing pool: pins shrink its batch


class OrderedTicket(NamedTuple):
    ticket: Ticket
    payment: int = 0
    pinned_blocks: int = 0


def order_round(
    members: list[Ticket], worker: WorkerView, options: RouterOptions
) -> list[OrderedTicket]:
    if len(members) == 1 or options.admission == "fcfs":
        return list(map(OrderedTicket, members))
    prompts, bids = [x.demand.hashes for x in members], [x.bid for x in members]
    nodes = prefix_tree(prompts)
    if not any(bids):
        return [OrderedTicket(members[number]) for number in depth_first(nodes[0])]
    pins: dict[int, int] = {}
    if options.lift_resident:
        nodes, pins = _reshape(nodes, prompts, worker, options.pin_fraction)
    order, payments = hold_auction(nodes, bids, [x.demand.tenant for x in members])
    return [
        OrderedTicket(members[number], payments[number], pins.get(number, 0)) for number in order
    ]


def _reshape(
    nodes: list[PrefixNode], prompts: list[Sequence[int]], worker: WorkerView, share: float
) -> tuple[list[PrefixNode], dict[int, int]]:
    """The tree that the auction orders, and the blocks that its requests pin."""
    pool = worker.about.limits.kv_tokens // worker.about.block_size
    resident: Container[int] = worker.cache.held

    def is_resident(node: PrefixNode) -> bool:
        hashes = prompts[node.first]
        if hashes[node.depth - 1] not in resident:
            return False
        return resident is not worker.cache.held or worker.cache.can_resume(hashes, node.depth)

    if _distinct_blocks(nodes, prompts) > pool:
        resident = _left_by(reversed(worker.generation.latest), pool)
        found = [_match(hashes, resident) for hashes in prompts]
        warm = [i for i, hashes in enumerate(prompts) if 2 * found[i] > len(hashes)]
        size = len({block for i in warm for block in prompts[i][: found[i]]})
        if size > pool * share * _CROWDED and len(warm) < len(prompts):
            first = prefix_tree(prompts, warm)
            lift(first, is_resident, pool)
            rest = prefix_tree(prompts, sorted({*range(len(prompts))} - {*warm}))
            return [PrefixNode(0, 0, [first[0], rest[0]], fixed=True), *first, *rest], {}
    return nodes, lift(nodes, is_resident, int(pool * share))


def _distinct_blocks(nodes: list[PrefixNode], prompts: list[Sequence[int]]) -> int:
    repeats = sum(node.depth * (len(node.children) - 1) for node in nodes)
    return sum(map(len, prompts)) - repeats


def _left_by(newest_first: Iterable[Ticket], pool: int) -> set[int]:
    """The blocks of these requests that a pool still has after them, as it evicts the oldest."""
    blocks: set[int] = set()
    for demand in (ticket.demand for ticket in newest_first):
        own = demand.hashes[_match(demand.hashes, blocks) :]
        if (pool := pool - len(own) - 1 - demand.output_tokens // demand.block_size) < 0:
            break
        blocks.update(own)
    return blocks


def _match(hashes: Sequence[int], blocks: Container[int]) -> int:
    return bisect_left(hashes, True, key=lambda block: block not in blocks)
